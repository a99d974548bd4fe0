"""Which kernels have room on a GPU. A multiprocessor holds one block.

Under MPS a GPU's processes share its multiprocessors; time-sliced, each has all of them. Only a kernel that needs all
its blocks at once is counted. Any other runs in waves on whatever is free, and always ends.
"""

import collections

from . import locks
from .state import as_wait, node, poll

_held = collections.Counter()  # this process's blocks, by GPU


def free(gpu):
    return node.multiprocessors - _held[gpu] - (locks.held_by_others(gpu) if node.mps else 0)


def kernel(gpu, run, resident=0):
    """Return `run`, made to wait for room. It holds `resident` blocks from its start to its end.

    A kernel with resident blocks may spin, so it also holds up its hardware queue.
    """
    resident = min(resident, node.multiprocessors)

    def in_waves():
        poll(lambda: free(gpu) > 0)
        run()

    def all_at_once():
        poll(lambda: _change(gpu, resident))
        try:
            run()
        finally:
            _change(gpu, -resident)

    return as_wait(all_at_once) if resident else in_waves


def _change(gpu, blocks):
    """Take blocks or give them back. Return False if there is no room."""
    with locks.exclusive(gpu):
        if blocks > 0 and blocks > free(gpu):
            return False
        _held[gpu] += blocks
        locks.hold(gpu, _held[gpu])
        return True
