"""What Comm's staging relies on the driver for, on the simulated node and on a real GPU alike."""

import numpy as np
import pytest

from mpigpushare.arrays.view import ndarray_at
from mpigpushare.cuda import driver, memory, pointers, steps, streams

pytestmark = [pytest.mark.gpu, pytest.mark.size(1, 2), pytest.mark.once]


@pytest.mark.parametrize("kind", [pointers.PINNED, pointers.PAGEABLE])
def test_a_copy_of_rows_touches_only_the_rows(kind, bench, gpu):
    host = np.empty(99, np.uint8)
    if kind == pointers.PINNED:
        host = ndarray_at(memory.allocate_pinned(gpu, 99), (99,), host.dtype)
        bench.callback(memory.free_pinned, gpu, host.ctypes.data)
    assert driver.is_initialized()
    assert pointers.inspect(host.ctypes.data).kind == kind
    host[:], device, expected = range(99), bench.zeros(99), np.zeros((9, 11), np.uint8)
    expected[:, 8:] = host.reshape(9, 11)[:, 8:]  # the last row ends with the allocation, though its pitch does not
    bench.run(steps.copy_rows(device + 8, host.ctypes.data + 8, 3, 11, 9))
    np.testing.assert_array_equal(bench.get(device, 99, np.uint8), expected.ravel())
    host[:] = 0
    bench.run(steps.copy_rows(host.ctypes.data + 8, device + 8, 3, 11, 9))
    np.testing.assert_array_equal(host, expected.ravel())


def test_the_quick_test_of_a_stream_follows_its_work(bench):
    (words, address), is_idle = bench.host_words(), streams.idle_test(bench.stream)
    steps.batch([steps.wait_for_count(address, 1)])(bench.stream)
    was_idle, words[0] = is_idle(), 1
    streams.synchronize(bench.gpu, bench.stream)
    assert (was_idle, is_idle()) == (False, True)
