"""Call: one rank's side of a collective, as far as it can know it alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..algorithms.moves import Kind
from ..arrays.view import Shape, View
from ..cuda.steps import Step
from ..sharing.registrations import Registration
from .agreement import RECORD, Description
from .results import Room
from .table import digest_of


class Arguments(NamedTuple):
    """A call as the user made it. `op` and `root` are None where the collective has none."""

    name: str
    x: Any
    out: Any
    op: Any = None
    root: Any = None
    counts: tuple[int, ...] | None = None


class Item(NamedTuple):
    """One x and its out."""

    kind: Kind
    shape: Shape  # of x, or in a ragged call of one row
    nbytes: int  # likewise
    views: tuple[View | None, View | None]  # None where this rank reads or writes nothing


class Call:
    """One that `repeats` is kept for the next call on the same addresses, and holds none of its arrays."""

    # Most calls leave these as they are.
    is_list = has_result = False
    attachment = b""
    room: Room | None = None  # for a ragged result, whose length is not known yet
    uses_stream = False
    repeats = True
    source: Callable[[], int] | None = None  # gives the current stream of the arrays' library
    reason: str | None = None  # why this rank's arrays are not used where they lie
    has_repeated = False

    def __init__(self, name: str) -> None:
        self.name, self.record = name, b""
        self.items: list[Item] = []
        self.before: list[Step] = []  # to run before the ranks agree
        self.first: list[Step] = []  # after that, and before the program
        self.after: list[Step] = []
        #: What must still hold for the call to be repeated. A check takes x and out.
        self.registrations: list[Registration] = []
        self.checks: list[Callable[[Any, Any], bool]] = []
        #: By the records of all ranks.
        self.programs: dict[bytes, Step] = {}

    def description(self) -> Description:
        if not self.items and not self.is_list:
            return Description(self.name)
        terms: list[tuple[str, object]] = [("x", f"a list of {len(self.items)}" if self.is_list else "one array")]
        for index, (kind, shape, _, _) in enumerate(self.items):
            of = f" of x[{index}]" if self.is_list else ""
            terms += (f"dtype{of}", kind.dtype.name), (f"shape{of}", shape)
        terms += [(term, getattr(item.kind, term)) for item in self.items[:1] for term in ("op", "root")]
        return Description(self.name, tuple(terms))


def without_arrays(name: str, access: int = 0) -> Call:
    """Return a call such as a barrier."""
    call = Call(name)
    call.record = RECORD.pack(digest_of(name), 0, access, 0, 0, 0, 0)
    return call
