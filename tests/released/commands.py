"""Running a command as a user does, by no name inside the package."""

import runpy
import sys
from unittest import mock


def run_here(*words):
    """Run `python -m mpigpushare WORDS` in this process, and return its exit status."""
    with mock.patch.object(sys, "argv", ["mpigpushare", *map(str, words)]):
        try:
            runpy.run_module("mpigpushare", run_name="__main__")
        except SystemExit as end:
            return end.code or 0
    return 0
