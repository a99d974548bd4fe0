"""Operation: a send, a receive or a collective, from its start until this rank has queued all its work."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.operand import Operand
from ..cuda import streams


class Operation:
    # An operation begins with these.
    is_done = False
    is_captured = False  # in a graph, on its `user_stream`
    #: Once it is done: the marks from which its arrays are the program's again.
    marks: Sequence[int] = ()
    error: BaseException | None = None
    #: The stream on which it began, or None if it uses none; and what gives the current stream of its arrays' library.
    user_stream: int | None = None
    source: Callable[[], int] = staticmethod(streams.null)

    def release(self, is_user_stream: bool) -> Sequence[Operand]:
        """Return the arrays to hand back: on its `user_stream` those that `needs_hand_back`, and on another all."""
        raise NotImplementedError

    def wait(self, stream: int | None) -> None:
        """Return when it is done, with the stream behind its marks."""
        raise NotImplementedError

    def hurry(self) -> None:
        """Advance it as far as that waits for no rank. Raise if it can never be done."""
        raise NotImplementedError

    def outcome(self, stream: int | None) -> Any:
        """Return or raise what it has come to. Later work on the stream sees the result; without one, all work does."""
        raise NotImplementedError

    def peer(self) -> int | None:
        """Return the sender of a receive that is done."""
        return None

    def give_up(self) -> None:
        """Note that the program has dropped its request."""
