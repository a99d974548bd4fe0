"""The bytes that this process's work moves between GPUs and the host. They count when it is queued or captured."""

import collections

from .state import node

HOST = "host"
_PEER_RATE, _HOST_RATE, _SLOW_RATE = 50e9, 25e9, 5e9

traffic = collections.Counter()  # by source and target, each a GPU or HOST
seconds = 0.0  # what all of it would have taken, which is the time that events tell


def count(gpu, owner, nbytes, write):
    global seconds
    if owner != gpu:
        other = HOST if owner is None else owner
        traffic[(gpu, other) if write else (other, gpu)] += nbytes
        is_slow = (gpu, owner) in map(tuple, node.slow)
        seconds += nbytes / (_HOST_RATE if owner is None else _SLOW_RATE if is_slow else _PEER_RATE)
