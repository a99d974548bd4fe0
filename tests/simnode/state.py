"""What all parts of the simulated driver share: the node, its functions, violations and counts."""

import collections
import json
import os
import sys
import threading
import time

from .config import VARIABLE, VIOLATION, Node

node = Node(**json.loads(os.environ[VARIABLE]))
lock = threading.RLock()
#: Held while a free, an unmap or a copy to pageable memory waits for the GPU. No other thread can then queue work.
#: A finaliser or a signal handler may run in the thread that holds it.
blocking_call = threading.RLock()
functions = {}  # name: (function, the bindings' type of its first result)
counts = collections.Counter()
violations = []
expectations = []  # lists that take violations which a test provokes


class Refused(Exception):
    """A call fails with a status, named without its prefix."""

    @property
    def status(self):
        return self.args[0]


def api(returns=None):
    """Offer a function under its own name. It returns what follows the status."""

    def offer(function):
        functions[function.__name__] = function, returns
        return function

    return offer


def violation(what, status="ILLEGAL_ADDRESS"):
    """Record something that the platform forbids. Return a refusal, for calls that cannot go on."""
    if expectations:
        expectations[-1].append(what)
    else:
        violations.append(what)
        print(f"{VIOLATION} in process {os.getpid()}: {what}", file=sys.stderr, flush=True)
    return Refused(status, what)


def as_wait(run):
    """Mark a stream's operation as one that waits, and so holds up its hardware queue."""
    run.waits = True
    return run


def poll(test):
    """Wait for another process: eagerly at first, then cheaply."""
    start = time.monotonic()
    while not test():
        waited = time.monotonic() - start
        if waited < 2e-4:
            os.sched_yield()
        else:
            time.sleep(min(waited / 4, 3e-3))
