"""Raw memory and a stream for tests of the driver and the kernels, with nothing of a Group."""

import contextlib
import ctypes
import mmap
import os
import time

import numpy as np

from mpigpushare.cuda import memory, steps, streams
from mpigpushare.node import segment

MIB = 1 << 20


class Workbench(contextlib.ExitStack):
    def __init__(self, gpu, comm, *, simulated):
        super().__init__()
        self.gpu, self.comm, self.simulated = gpu, comm, simulated
        self.next, self.previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        self.stream = self.new_stream()
        self._imports = contextlib.ExitStack()

    def finish(self):
        """Let go of everything, in the order that the platform demands."""
        streams.synchronize_all(self.gpu)
        self._imports.close()
        self.comm.Barrier()
        self.close()

    def new_stream(self):
        return self.enter_context(streams.private_stream(self.gpu))

    def new_event(self, **options):
        event = streams.create_event(self.gpu, **options)
        self.callback(streams.destroy_event, self.gpu, event)
        return event

    def allocate(self, nbytes):
        address = memory.allocate(self.gpu, nbytes)
        self.callback(memory.free, self.gpu, address)
        return address

    def put(self, array, address=None):
        array = np.ascontiguousarray(array)
        address = address or self.allocate(max(array.nbytes, 1))
        self.run(steps.copy(address, array.ctypes.data, array.nbytes))
        return address

    def zeros(self, nbytes):
        return self.put(np.zeros(nbytes, np.uint8))

    def get(self, address, count=1, dtype=np.uint32):
        array = np.empty(count, dtype)
        self.run(steps.copy(array.ctypes.data, address, array.nbytes))
        return array

    def run(self, *some):
        steps.chain(some)(self.stream)
        streams.synchronize(self.gpu, self.stream)

    def host_words(self, nbytes=mmap.PAGESIZE, *, shared=False):
        """Return registered host words and their device address. If shared, all ranks get rank 0's."""
        own = segment.memfd("test")
        self.callback(os.close, own)
        os.ftruncate(own, nbytes)
        path = f"/proc/{os.getpid()}/fd/{own}"
        with open(self.comm.bcast(path) if shared else path, "r+b") as file:
            pages = mmap.mmap(file.fileno(), nbytes)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.callback(lambda: pages)  # keeps them mapped until they are unregistered
        device_address = memory.register(self.gpu, address, nbytes)
        self.callback(memory.unregister, self.gpu, address)
        return np.frombuffer(pages, np.uint32), device_address

    def exchange(self, value):
        """Return the previous rank's value."""
        return self.comm.allgather(value)[self.previous]

    def open(self, token):
        address = memory.open_legacy(self.gpu, token)
        self._imports.callback(memory.close_legacy, self.gpu, address)
        return address

    def table(self, address):
        """Return every rank's allocation, as this rank addresses it."""
        tokens = self.comm.allgather(memory.export_legacy(self.gpu, address))
        return [address if rank == self.comm.rank else self.open(token) for rank, token in enumerate(tokens)]

    def stays_busy(self, stream=None):
        time.sleep(0.05)
        return not streams.is_idle(self.gpu, stream or self.stream)

    @contextlib.contextmanager
    def forbidden(self, what):
        """Do something that the real driver lets pass or refuses, and the simulated one also records."""
        if not self.simulated:
            yield
            return
        from tests.simnode import control

        with control.expected_violations() as found:
            yield
        assert found
        assert all(what in each for each in found), found
