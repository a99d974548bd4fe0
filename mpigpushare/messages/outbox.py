"""The sender's half of a message. The headers are in headers.py, and marks in transport/counters.py.

A message is announced at once, so that it keeps its place in the order. Its data goes one of two ways:
  whole      The sender copies all of it to its buffer, at once or when there is room, and is done. The room is used
             again when the mark of the receiver's TAKEN has passed.
  in pieces  Without room it waits for CLEAR. Then it copies piece after piece, to a block that only matched messages
             may use, so unmatched ones cannot hold it up.
"""

import collections
import functools
import itertools
import pickle
from collections.abc import Iterable, Sequence

import numpy as np

from ..algorithms.choice import PINNED_STAGING_BYTES
from ..algorithms.schedule import Copy
from ..arrays.view import flat_at
from ..calls.worker import Worker
from ..errors import agreed
from ..kernels import copies
from ..sharing.memory import HOST, Memory
from ..transport import copying
from . import headers
from .buffer import SMALL, Buffer, Spot
from .headers import HEADER, MESSAGE
from .probes import Probes
from .transfer import Send
from .unpinned import Unpinned

_BYTE = np.dtype(np.uint8)


class Outbox:
    """Without a stream, its methods queue only what can start at once, on the communication stream."""

    def __init__(self, worker: Worker, unpinned: Unpinned, probes: Probes) -> None:
        self._membership, self._counters, self._statistics = worker.membership, worker.counters, worker.statistics
        self._unpinned, self._probes, self.buffer = (
            unpinned,
            probes,
            Buffer(worker.membership, worker.mappings, worker.counters),
        )
        #: By number, the sends that are not all in the buffer: those that wait for room, and those that have CLEAR.
        self.waiting: collections.OrderedDict[int, Send] = collections.OrderedDict()
        self.cleared: collections.OrderedDict[int, Send] = collections.OrderedDict()
        self.untaken: dict[int, tuple[Send, Spot | None, int]] = {}  # pieces by number, each with its mark
        self.landing: collections.deque[tuple[Send, Spot, int, int, int]] = collections.deque()  # for other nodes
        #: How many ranks have yet to take a spot that was announced to several.
        self.readers: dict[Spot, int] = {}
        self.refused: list[Send] = []  # until their errors have been raised
        self.numbers = itertools.count(1)

    def begin(self, sends: Sequence[Send], stream: int | None) -> None:
        """Announce sends in their order, and copy those that there is room for. If this raises, none is announced."""
        _, mark = self._copy_in(sends, stream, False)
        for send in sends:
            if send.length == send.nbytes and (send.link.local >= 0 or not send.nbytes):
                self._post_whole(send, mark if send.array.on_gpu and send.nbytes else 0)  # a mark is of one node
                continue
            if stream is not None and send.array.on_gpu:
                send.after = mark = mark or self._counters.enter(stream).mark(stream)
            send.number = next(self.numbers)
            self.waiting[send.number] = send
            send.link.post(_announcement(send, 0, 0, 0))
            if send.spot:
                self._post_piece(send, mark)

    def push(self, sends: Iterable[Send], stream: int | None, in_order: bool = False) -> bool:
        """Copy what there is room for by now; `in_order`, up to the first that has none. Say whether there was any."""
        copied, mark = self._copy_in(sends, stream, in_order)
        for send in copied:
            self._post_piece(send, mark)
        return bool(copied)

    def advance(self) -> bool:
        """Go on with the sends that no call is waiting for. Say whether there was anything to do."""
        has_moved = False
        for sends in self.cleared, self.waiting:
            has_moved |= self.push((each for each in sends.values() if not each.is_awaited), None, True)
        while self.landing and self._counters.has_passed(self.landing[0][4]):
            self._post(*self.landing.popleft())
            has_moved = True
        return has_moved

    def note_untaken(self, send: Send, spot: Spot | None, mark: int) -> tuple[int, int]:
        """Keep the spot of a whole message that is about to be announced. Return its block's number, and its start."""
        self.untaken[send.number] = send, spot, mark
        if not spot:
            return 0, 0
        block, start, _ = spot
        if send.link.told.get(block.number) is not block.ticket:
            send.link.tell(block.number, block.ticket)
        return block.number, start

    def on_taken(self, number: int, mark: int) -> None:
        _, spot, own_mark = self.untaken.pop(number)
        if spot and self.readers and (others := self.readers.pop(spot, 1) - 1):
            self.readers[spot] = others
        elif spot:  # a refused piece may not even have been written yet
            self.buffer.draining.append((mark or own_mark, spot))

    def on_clear(self, number: int) -> None:
        if send := self.waiting.pop(number, None):  # else all of it has found room meanwhile
            send.is_cleared, self.cleared[number] = True, send

    def on_refusal(self, number: int, details: bytes) -> None:
        whole = self.untaken.get(number)
        if send := whole[0] if whole else next((each for each in self.unreceived() if each.number == number), None):
            send.error = agreed(pickle.loads(details))
            self.refused.append(send)
            self._finish(send)

    def unreceived(self) -> list[Send]:
        unsent = *self.waiting.values(), *self.cleared.values(), *(each[0] for each in self.landing)
        return list(dict.fromkeys((*unsent, *(each[0] for each in self.untaken.values()))))

    def close(self) -> None:
        for each in self.waiting, self.cleared, self.untaken, self.buffer.draining, self.landing, self.refused:
            each.clear()
        self.buffer.blocks = {}

    @functools.cached_property
    def _is_time_sliced(self) -> bool:
        return self._membership.is_time_sliced

    def _copy_in(self, sends: Iterable[Send], stream: int | None, in_order: bool) -> tuple[list[Send], int]:
        """Copy sends to spots in the buffer. Return those, and the mark from which the data of GPU arrays is there."""
        copied: list[Send] = []
        tasks: list[copies.CopyTask] = []
        over_pcie, prefers_host = True, self._is_time_sliced and _suit_copy_engines(sends)
        try:
            for send in sends:
                x, nbytes = send.array, send.nbytes - send.sent
                if not nbytes or (send.after and not self._may_read(send, stream)):
                    continue
                on_gpu = x.on_gpu and not prefers_host and self._probes.reads_gpu(send.link, send.nbytes)
                spot = self.buffer.take(on_gpu, SMALL, nbytes) or self.buffer.find_room(on_gpu, nbytes, send.is_cleared)
                if not spot:
                    if in_order:
                        break
                    continue
                block, start, end = send.spot = spot
                send.length = nbytes = min(nbytes, end - start)
                copied.append(send)
                if on_gpu:
                    tasks.append(copies.task(nbytes, x.ptr, block.memory.ptr + start, x.layout, (), send.sent))
                    over_pcie = False
                else:
                    tasks += self._copy_to_host(send, block.memory, start, stream)
            if not tasks:
                return copied, 0
            stream = self._counters.messages_stream if stream is None else stream
            return copied, self._counters.enter(stream).copy(tasks, stream, over_pcie)
        except Exception:
            self.buffer.draining += [(0, send.spot) for send in copied if send.spot]
            raise

    def _may_read(self, send: Send, stream: int | None) -> bool:
        return (stream is not None and send.array.on_gpu) or self._counters.has_passed(send.after)

    def _copy_to_host(self, send: Send, memory: Memory, start: int, stream: int | None) -> list[copies.CopyTask]:
        """Copy to a block in host memory now, or return the task that will."""
        x = send.array
        if x.on_gpu:
            if address := self._unpinned.address(memory):
                return [copies.task(send.length, x.ptr, address + start, x.layout, (), send.sent)]
            if stream is not None:
                self._counters.finish(stream)
        self._unpinned.copy(x, Copy(send.sent, send.length, memory.ptr + start), False, unpack=False)
        return []

    def _post_whole(self, send: Send, mark: int) -> None:
        link = send.link
        if self._statistics and send.spot:
            self._count(send, send.spot)
        send.number, send.sent, send.marks = next(self.numbers), send.nbytes, (mark,)
        if link.post(_announcement(send, *self.note_untaken(send, send.spot, mark), mark)):
            del send.array
            send.is_done = True
        else:
            link.when_written(functools.partial(self._finish, send))

    def _post_piece(self, send: Send, mark: int) -> None:
        spot, start, mark = send.spot, send.sent, mark if send.array.on_gpu else 0
        assert spot
        if self._statistics and start + send.length == send.nbytes:
            self._count(send, spot)
        send.spot, send.sent = None, start + send.length
        if mark:  # a counter's marks pass in their order
            send.marks = [*(each for each in send.marks if not self._counters.has_passed(each)), mark]
        if send.sent == send.nbytes:
            (self.cleared if send.is_cleared else self.waiting).pop(send.number)
        if send.link.local < 0:  # MPI can send it only once it is in host memory
            self.landing.append((send, spot, start, send.length, mark))
        else:
            self._post(send, spot, start, send.length, mark)

    def _post(self, send: Send, spot: Spot, start: int, nbytes: int, mark: int) -> None:
        (block, offset, _), number, link = spot, next(self.numbers), send.link
        self.untaken[number], head = (send, spot, mark), (headers.PIECE, 0, 0, number, send.number, start, nbytes)
        if link.local < 0:
            data = flat_at(block.memory.ptr + offset, nbytes, _BYTE)
            is_written = link.post(HEADER.pack(*head, headers.ENCLOSED, 0, 0), data)
        else:
            link.tell(block.number, block.ticket)
            is_written = link.post(HEADER.pack(*head, block.number, offset, mark))
        if start + nbytes == send.nbytes:
            self._finish(send) if is_written else link.when_written(functools.partial(self._finish, send))

    def _finish(self, send: Send) -> None:
        if not send.is_done:
            if send.error:
                (self.cleared if send.is_cleared else self.waiting).pop(send.number, None)
            del send.array
            send.is_done = True

    def _count(self, send: Send, spot: Spot) -> None:
        assert self._statistics
        route = "eager buffer in host memory" if spot[0].memory.kind == HOST else "eager buffer on the GPU"
        reason = (
            self._probes.why_not(send.link, send.nbytes) if send.array.on_gpu and spot[0].memory.kind == HOST else ""
        )
        if send.link.local < 0:
            route, reason = "MPI, through host memory", ""
        elif send.sent:
            route, reason = f"{route}, in pieces", "the buffer had no room for all of it"
        self._statistics.count("send", route, reason, send.nbytes)


def _announcement(send: Send, block: int, start: int, mark: int) -> bytes:
    code, details = headers.code_of(send.array.dtype)
    if len(send.array.shape) != 1:
        details += headers.shape_details(send.array.shape)
    return (
        HEADER.pack(
            MESSAGE, len(details), send.peers.context, send.number, send.tag, code, send.nbytes, block, start, mark
        )
        + details
    )


def _suit_copy_engines(sends: Iterable[Send]) -> bool:
    """Say whether a call's sends cost less through host memory than a context switch would."""
    if not isinstance(sends, Sequence) or len(sends) > copying.MOST_MEMCPYS:
        return False
    return not any(send.array.layout for send in sends) and sum([send.nbytes for send in sends]) <= PINNED_STAGING_BYTES
