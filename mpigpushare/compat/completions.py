"""The table of mpi4py's methods that complete requests."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpi4py import MPI


class Of(enum.Enum):
    """Which requests a method completes, by the end of its name."""

    ONE = ""
    ANY = "any"
    ALL = "all"
    SOME = "some"


class Completion(NamedTuple):
    of: Of
    waits: bool
    frees: bool  # the requests that are complete
    unpickles: bool  # and so returns their values too
    #: The name of the method that does the same without waiting.
    test: str

    def indices(self, result: Any, is_test: bool, count: int) -> Sequence[int]:
        """Return which of so many requests a result says are complete, in the order of their statuses."""
        first = result[0] if isinstance(result, tuple) else result
        if self.of is Of.ONE or self.of is Of.ALL:
            return range(count if (self.waits and not is_test) or first else 0)
        return (first or ()) if self.of is Of.SOME else ([first] if first != MPI.UNDEFINED else [])

    def ends_wait(self, result: Any) -> bool:
        """Say whether the wait would have returned, given the result of its test."""
        if self.of is Of.ANY:
            return bool(result[1])
        first = result[0] if self.unpickles else result
        return first != [] if self.of is Of.SOME else bool(first)

    def as_wait(self, result: Any) -> Any:
        """Return what the wait would have, given such a result."""
        if self.of is Of.ANY:
            return (result[0], result[2]) if self.unpickles else result[0]
        return result[1] if self.unpickles and self.of is not Of.SOME else result


def _row(verb: str, of: Of) -> tuple[str, Completion]:
    waits, frees = verb.lower() == "wait", not verb.endswith("_")
    name = (verb + of.value).rstrip("_")
    test = name.replace("Wait", "Test").replace("wait", "test")
    return name, Completion(of, waits, frees, frees and verb.islower(), test)


COMPLETIONS = dict(
    _row(verb, of) for of in Of for verb in ("Wait", "Test", "Get_status_", "wait", "test", "get_status_")
)
