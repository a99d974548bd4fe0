"""Calls that a test has told to fail."""

import fnmatch

from .state import Refused

active = []


class Fault:
    """Fail the nth matching call from now, or every one."""

    def __init__(self, pattern, nth, status, spare):
        self.pattern, self.nth, self.status, self.spare = pattern, nth, status, spare
        self.seen, self.failed = 0, []

    def check(self, name):
        if not fnmatch.fnmatchcase(name, self.pattern) or name in self.spare:
            return
        self.seen += 1
        if self.nth in (None, self.seen):
            self.failed.append(name)
            raise Refused(self.status if name.startswith("cu") else "INTERNAL_ERROR")
