"""A seeded random story of processes that allocate, send, export, open and drop arrays, and are killed.

A model says who holds each array. It must keep its content while anyone does, and be freed soon after, with no call.
"""

import itertools
import multiprocessing
import pickle
import random
import sys
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

import cupy

import mpigpushare as mgs

LENGTH = 1 << 14


class Actor:
    """What one process can be told to do."""

    def __init__(self):
        self.views, self.handles, self.live = {}, {}, set()

    def allocate(self, view, number, kind):
        self.live.add(number)
        if kind == "cupy":
            x = cupy.empty(LENGTH, "int32")
            weakref.finalize(x, self.live.discard, number)
            handle = mgs.export(x)
            self.views[view] = handle.open()
            handle.release()
        else:
            self.views[view] = mgs.empty(LENGTH, "int32", kind)
            self.views[view]._memory.cleanup.callback(self.live.discard, number)
        cupy.asarray(self.views[view])[...] = number  # nothing waits for this but the sending

    def send(self, view):
        return bytes(ForkingPickler.dumps(self.views[view]))

    def export(self, view, key):
        self.handles[key] = mgs.export({"x": [self.views[view]]})
        return pickle.dumps(self.handles[key])

    def release(self, key):
        self.handles.pop(key).release()

    def open(self, view, sent):
        try:
            got = pickle.loads(sent)
            shared = got.open()["x"][0] if isinstance(got, mgs.Handle) else got
            assert shared.shape == (LENGTH,)
        except mgs.StaleHandleError:
            return False
        self.views[view] = shared
        return True

    def read(self, view):
        x = cupy.asarray(self.views[view]).get()
        return int(x.min()), int(x.max())

    def drop(self, view):
        del self.views[view]

    def living(self):
        assert "mpi4py" not in sys.modules
        return self.live.copy()


def serve(connection):
    actor = Actor()
    while True:
        name, arguments = connection.recv()
        connection.send(getattr(actor, name)(*arguments))


class Process:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()
        self.is_alive = True

    def ask(self, name, *arguments):
        self._connection.send((name, arguments))
        return self._connection.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
        self.is_alive = False


class Array(NamedTuple):
    number: int
    owner: Process
    kind: str


class Hold(NamedTuple):
    """A view, a handle that is not released, or a reference that is not opened; and the process whose it is."""

    key: int
    array: Array
    process: Process
    sent: bytes = b""


class Story:
    def __init__(self, seed, processes=3):
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.processes = [Process() for _ in range(processes)]
        self.views, self.references, self.handles, self.released = [], [], [], []

    def allocate(self):
        owner = self.random.choice(self.processes)
        array = Array(next(self.numbers), owner, self.random.choice(["device", "vmm", "host", "cupy"]))
        owner.ask("allocate", array.number, array.number, array.kind)
        self.views.append(Hold(array.number, array, owner))

    def send(self):
        if view := self._pick(self.views):
            self.references.append(view._replace(sent=view.process.ask("send", view.key)))

    def receive(self):
        if reference := self._pick(self.references, remove=True):
            is_open, is_sure = self._open(reference), reference.process.is_alive
            assert (is_open or not is_sure) if reference.array.owner.is_alive else not is_open, reference

    def export(self):
        if view := self._pick([each for each in self.views if each.process is each.array.owner]):
            key = next(self.numbers)
            self.handles.append(view._replace(key=key, sent=view.process.ask("export", view.key, key)))

    def open(self):
        if handle := self._pick(self.handles + self.released):
            assert self._open(handle) == (handle in self.handles), handle

    def release(self):
        if handle := self._pick(self.handles, remove=True):
            handle.process.ask("release", handle.key)
            self.released.append(handle)

    def drop(self):
        if view := self._pick(self.views, remove=True):
            view.process.ask("drop", view.key)

    def read(self):
        if view := self._pick(self.views):
            self._read(view)

    def kill(self):
        """Views of its host and VMM memory stay valid. CUDA promises nothing for the others."""
        victim = self.processes.pop(self.random.randrange(len(self.processes)))
        for view in [each for each in self.views if victim in (each.process, each.array.owner)]:
            if view.process is victim or view.array.kind in ("device", "cupy"):
                self.views.remove(view)
                if view.process is not victim:
                    view.process.ask("drop", view.key)
        victim.kill()
        self.released += [each for each in self.handles if each.process is victim]
        self.handles = [each for each in self.handles if each.process is not victim]
        self.processes.append(Process())
        for view in self.views:
            self._read(view)

    def check(self, *, settled):
        holds = [each for each in self.views + self.references + self.handles if each.process.is_alive]
        deadline = time.monotonic() + 20
        for process in self.processes:
            held = {each.array.number for each in holds if each.array.owner is process}
            assert process.ask("living") >= held
            while settled and (found := process.ask("living")) != held:
                assert found >= held and time.monotonic() < deadline, (found, held)
                time.sleep(0.02)

    def _pick(self, holds, remove=False):
        hold = self.random.choice(holds) if holds else None
        if hold and remove:
            holds.remove(hold)
        return hold

    def _open(self, hold):
        view = Hold(next(self.numbers), hold.array, self.random.choice(self.processes))
        if is_open := view.process.ask("open", view.key, hold.sent):
            self.views.append(view)
            self._read(view)
        return is_open

    def _read(self, view):
        assert view.process.ask("read", view.key) == (view.array.number,) * 2, view


def play(seed, steps=300, kills=2):
    story = Story(seed)
    weights = {"allocate": 2, "send": 4, "receive": 4, "export": 1, "open": 2, "release": 1, "drop": 6, "read": 1}
    for step in range(1, steps + 1):
        getattr(story, *story.random.choices(list(weights), list(weights.values())))()
        if step < steps and step % (steps // (kills + 1)) == 0:
            story.kill()
        story.check(settled=step % 25 == 0)
    while story.references:
        story.receive()
    while story.views or story.handles:
        story.drop(), story.release()
    story.check(settled=True)
