"""The table of mpi4py's methods that complete requests."""

import enum
from typing import NamedTuple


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


def _row(verb: str, of: Of) -> tuple[str, Completion]:
    waits, frees = verb.lower() == "wait", not verb.endswith("_")
    name = (verb + of.value).rstrip("_")
    test = name.replace("Wait", "Test").replace("wait", "test")
    return name, Completion(of, waits, frees, frees and verb.islower(), test)


COMPLETIONS = dict(
    _row(verb, of) for of in Of for verb in ("Wait", "Test", "Get_status_", "wait", "test", "get_status_")
)
