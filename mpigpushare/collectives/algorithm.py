"""Algorithm: how a collective is carried out. A rank proposes the most direct that suits it, and runs it if all do."""

import operator
from collections.abc import Sequence

from .agreement import FIELDS, PLACES, Board
from .call import Call
from .pauses import Steps


class Algorithm:
    #: See agreement.py.
    number: int
    #: Whether ranks tell each other where their arrays lie.
    needs_places = True

    def suits(self, call: Call) -> bool:
        """Say whether this rank's side of a call could take this algorithm."""
        return True

    def is_written_by_peers(self, call: Call) -> bool:
        """Say whether other ranks would write this rank's result."""
        return False

    def propose(self, call: Call) -> bool:
        """Make the arrays ready, and fill in the call's part of the record. Return False to try the next."""
        raise NotImplementedError

    def set_up(self) -> object:
        """Collective. Do what a proposal with SET_UP has asked for."""
        raise NotImplementedError

    def run(self, call: Call, fields: Sequence[int]) -> Steps[None] | None:
        """Carry out a call, given all records. Return the steps that are left, if it has to wait again."""
        raise NotImplementedError

    def route(self, call: Call, fields: Sequence[int]) -> str:
        """Name what `run` has done, for the statistics."""
        raise NotImplementedError


class Places:
    """Where the ranks' arrays lie: in their records, or for a list attached to those."""

    def __init__(self, board: Board, size: int) -> None:
        self._board = board
        self._in_records = operator.itemgetter(*(FIELDS * r + PLACES + at for r in range(size) for at in range(4)))

    def give(self, call: Call, places: Sequence[int]) -> None:
        if call.is_list:
            self._board.attach(places)
        else:
            call.places = places

    def of_all(self, call: Call, fields: Sequence[int]) -> Sequence[int]:
        """Return each rank's in turn."""
        return self._board.attachments() if call.is_list else self._in_records(fields)
