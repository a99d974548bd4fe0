"""Python programs that a rank spawns, such as the workers of MPIPoolExecutor, run under `run` as it does."""

import functools
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from .comm import Comm

_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_RUN = ["-m", "mpigpushare", "run"]


def pass_on(flags: list[str]) -> None:
    """Have Spawn and Spawn_multiple put `run` and its flags before a program of this interpreter's."""
    one, several = Comm.Spawn, Comm.Spawn_multiple

    @functools.wraps(one)
    def spawn(comm: Comm, command: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        return one(comm, command, under_run(command, args, flags) or args, *rest, **options)

    @functools.wraps(several)
    def spawn_multiple(comm: Comm, command: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        changed: Any = [under_run(*each, flags) for each in zip(command or (), args or (), strict=False)]
        # They will share one COMM_WORLD, of which every rank or none must use Comm.
        is_whole = bool(changed) and all(changed) and len(changed) == len(command) == len(args)
        return several(comm, command, changed if is_whole else args, *rest, **options)

    Comm.Spawn, Comm.Spawn_multiple = spawn, spawn_multiple  # type: ignore[method-assign, assignment]


def under_run(command: Any, arguments: Sequence[Any] | None, flags: list[str]) -> list[str] | None:
    """Return the arguments with `run` after the interpreter's own options, or None for any other program."""
    if not isinstance(command, str | bytes | os.PathLike) or not arguments or not _is_this_python(command):
        return None
    words, index = list(map(os.fsdecode, arguments)), 0
    while index < len(words) and words[index].startswith("-") and words[index][:2] not in ("-m", "-c", "-"):
        if words[index][1] not in "WX-" and {"m", "c"} & set(words[index]):  # as in -um, which `run` cannot follow
            return None
        index += 1 + (words[index] in _WITH_VALUE)
    if words[index : index + len(_RUN)] == _RUN:
        return words
    return [*words[:index], *_RUN, *flags, *words[index:]] if index < len(words) else None


def _is_this_python(command: str | bytes | os.PathLike[Any]) -> bool:
    """A link to it from another directory may belong to another environment."""
    found = shutil.which(os.fsdecode(command))
    if not found or not os.path.samefile(found, sys.executable):
        return False
    return os.path.samefile(os.path.dirname(found), os.path.dirname(sys.executable))
