"""Amending a module when the user's program imports it, which lets the program configure it first."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Amend = Callable[[ModuleType], None]


def after_import(name: str, amend: Amend) -> None:
    """Call `amend` with a module before its importer sees it, or now if it has been imported."""
    if name in sys.modules:
        amend(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, amend))


class _Finder:
    """Finds one module as usual, and has its loader amend it."""

    def __init__(self, name: str, amend: Amend) -> None:
        self._name, self._amend, self._searching = name, amend, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_amend(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:  # a loader may serve several modules
                sys.meta_path.remove(self)
                self._amend(module)

        spec.loader.exec_module = execute_and_amend
        return spec  # type: ignore[no-any-return]
