"""Things of which a process must have one, although any of its threads may be the first to ask."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

_Result = TypeVar("_Result")


def once(make: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `functools.cache`, under which two threads can each make their own. Only a miss takes the lock."""
    lock, made = threading.RLock(), functools.cache(make)

    @functools.cache
    def get(*arguments: Hashable) -> _Result:
        with lock:
            return made(*arguments)

    return get
