"""Long queues cost linear work and are not taken for deadlocks, and a hopeless wait ends early."""

import contextlib
import itertools
import sys
import threading
import time

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import queues

pytestmark = pytest.mark.quick(1)
LENGTH = 1 << 16  # elements of int32, so the buffer holds 256 messages
FEW, MANY = 750, 3000
QUEUED, QUEUED_SECONDS = 200, 4  # a real deadlock is named within 3 s


def calls_for_reversed_messages(group, count, counter):
    """Send from the first rank to the last. Return the number of function calls that all threads made."""
    values, out, last = np.arange(LENGTH + count, dtype="i4"), np.empty(LENGTH, "i4"), group.size - 1
    group.barrier()
    before = next(counter)
    requests = [group.isend(values[tag:][:LENGTH], last, tag=tag) for tag in range(count * (group.rank == 0))]
    group.barrier()
    for tag in reversed(range(count * (group.rank == last))):
        group.recv(out, 0, tag=tag)
        assert (out[0], out[-1]) == (tag, tag + LENGTH - 1)
    for request in requests:
        request.wait()
    group.barrier()
    return int(group.allreduce(np.array(next(counter) - before)))


def receive_in_reverse():
    counter = itertools.count()
    for install in (threading.setprofile, sys.setprofile):
        install(lambda *_: next(counter))
    with mgs.Group(timeout=queues.JOB_TIMEOUT) as group:
        few, many = (calls_for_reversed_messages(group, count, counter) for count in (FEW, MANY))
    # Linear work gives a little over 1, since more of the messages are beyond the buffer. Quadratic work gives over 4.
    growth = (many / MANY) / (few / FEW)
    assert growth < 2.5, f"a message takes {few // FEW} calls among {FEW}, and {many // MANY} among {MANY}"


@pytest.mark.parametrize("ranks", [1, 2])
def test_sends_beyond_the_buffer_that_are_received_in_reverse_take_linear_work(ranks):
    queues.run(receive_in_reverse, node=None, ranks=ranks)


def send_to_a_closed_rank(library):
    with contextlib.ExitStack() as stack:
        kit, group = stack.enter_context(queues.groups(1, library))
        x = kit.put(np.ones(4))
        group.barrier()
        if group.rank:
            with contextlib.suppress(mgs.MismatchError, mgs.PeerFailedError):  # it may hear of the message
                stack.close()
            return
        time.sleep(0.5)
        began = time.monotonic()
        with pytest.raises((mgs.MismatchError, mgs.PeerFailedError), match="rank 1"):
            group.send(x, 1)
            stack.close()
        assert time.monotonic() - began < queues.TIMEOUT / 2


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_send_to_a_closed_rank_of_another_node_names_it_within_seconds(gpu_node, library):
    queues.run(send_to_a_closed_rank, library, node=gpu_node if library == "cupy" else None, hosts=(1, 1))


def wait_behind_started_calls(library):
    """Rank 0 waits for a call that rank 1 has started, while rank 1 waits for rank 0's next message.

    Rank 2 holds back the calls before that one: its CPU with host arrays, and otherwise its GPU.
    """
    with queues.groups(1, library) as (kit, group):
        arrays, requests = [kit.put(np.full(4, number)) for number in range(QUEUED)], []
        for x in arrays:
            if group.rank == 2:
                kit.delay(QUEUED_SECONDS / QUEUED)
            requests.append(group.start("allreduce", x, out=x))
        if group.rank == 0:
            group.send(kit.get(requests[-1].wait()), 1)
        elif group.rank == 1:
            np.testing.assert_array_equal(group.recv(np.zeros(4, int), 0), group.size * (QUEUED - 1))
        for number, request in enumerate(requests):
            np.testing.assert_array_equal(kit.get(request.wait()), group.size * number)


@pytest.mark.quick(1)
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_rank_behind_a_long_queue_of_started_calls_is_in_no_deadlock(gpu_node, library):
    queues.run(wait_behind_started_calls, library, node=gpu_node if library == "cupy" else None, ranks=3)
