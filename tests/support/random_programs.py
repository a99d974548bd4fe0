"""Random mpi4py programs, whose results MPI defines to the byte.

All ranks draw a step from `shared`, and each draws its own datatypes and ways to receive from `own`. Where a buffer
lies comes from a third generator, so a program is the same on host arrays and on GPU arrays.
"""

import functools
import random
import zlib

import numpy as np
from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, ANY_TAG, IN_PLACE, PROC_NULL, Request

from . import kits
from .random_messages import Buffer, Datatypes, divisor, scattered

_HOST = kits.by_name("numpy")
_IS_MPICH = MPI.get_vendor()[0] == "MPICH"
_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 24, 30)
_WAYS = ("Wait", "Test", "Waitall", "Testall", "Waitany", "Testany", "Waitsome", "Testsome")
_OPERATIONS = {
    "bool": ("LAND", "LOR", "LXOR"),
    **dict.fromkeys(("int32", "int64", "uint64"), ("SUM", "PROD", "MIN", "MAX", "BAND", "BOR", "BXOR", "LAND")),
    **dict.fromkeys(("float32", "float64"), ("SUM", "PROD", "MIN", "MAX")),
    "complex128": ("SUM",),
}


@functools.cache
def _has_persistent_collectives():
    try:
        MPI.COMM_SELF.Barrier_init().Free()
    except NotImplementedError:
        return False
    return True


class Program:
    """`play` returns what this rank saw, as (where, value). `on_gpu` is the share of buffers that are the kit's."""

    def __init__(self, seed, comm, nodes=1, kit=_HOST, on_gpu=0.0):
        self._has_any_source = nodes == 1 or not _IS_MPICH  # across nodes, MPICH can lose a message to one
        self._seed, self._comms, self._kit, self._on_gpu = seed, [comm], kit, on_gpu
        self._placing = random.Random(f"{seed} {comm.rank}")
        self._types, self._seen, self._unfinished, self._buffers = Datatypes(), [], [], []

    def play(self, steps):
        kinds = {self.messages: 6, self.ring: 1, self.copy: 6, self.reduce: 3, self.neighbours: 2, self.split: 1}
        for self.step in range(steps):
            self.shared = random.Random(f"{self._seed} step {self.step}")
            self.own = random.Random(f"{self._seed} step {self.step} {self._comms[0].rank}")
            (kind,) = self.shared.choices(list(kinds), list(kinds.values()))
            self.title, finishes = kind.__name__, self.shared.random() < 0.4
            kind(self.shared.choice(self._comms))
            if finishes:
                self._finish()
        self._finish()
        for comm in self._comms[1:]:
            comm.Free()
        return self._seen

    def split(self, comm):
        if self.shared.random() < 0.3 and len(self._comms) > 1:
            self._finish()
            self._comms.pop().Free()
        elif self.shared.random() < 0.3:
            self._comms.append(comm.Dup())
        else:
            self._comms.append(comm.Split(self.own.random() < 0.25, self.own.randrange(3)))

    def messages(self, comm):
        """Messages between random ranks. One side posts everything first, so that the other may block."""
        shared, element = self.shared, self._types.element(self.shared)
        sends_first, rounds = shared.random() < 0.6, shared.choice((1, 1, 1, 2))
        only_source = shared.randrange(comm.size) if shared.random() < 0.25 else None
        traffic = []
        for _ in range(shared.randint(1, 6)):
            source = shared.randrange(comm.size) if only_source is None else only_source
            tag = self.step * 64 + source * 2 + shared.randrange(2)  # so a tag names its source
            is_pickled = sends_first and rounds == 1 and shared.random() < 0.1
            traffic.append((source, shared.randrange(comm.size), tag, None if is_pickled else shared.choice(_LENGTHS)))
        sends = [self._send(comm, element, each, sends_first, rounds) for each in traffic if each[0] == comm.rank]
        coming, receives = [each for each in traffic if each[1] == comm.rank], []
        while coming:
            wanted = self.own.choice(coming)
            wanted = next(each for each in coming if each[2] == wanted[2])
            is_first = wanted is next(each for each in coming if each[0] == wanted[0])
            coming.remove(wanted)
            tag = ANY_TAG if is_first and self.own.random() < 0.4 else wanted[2]
            may_be_any = (tag != ANY_TAG or only_source is not None) and self._has_any_source
            source = ANY_SOURCE if may_be_any and self.own.random() < 0.4 else wanted[0]
            receives.append(self._receive(comm, element, source, tag, wanted, sends_first))
        for _ in range(rounds):
            if only_source is not None:  # keep other steps' messages from a receive with two wildcards
                comm.Barrier()
            pending = [start() for start in (sends if sends_first else receives)]
            if not sends_first:
                comm.Barrier()  # for ready sends
            pending += [start() for start in (receives if sends_first else sends)]
            self._complete(list(filter(None, pending)))
            if only_source is not None:
                comm.Barrier()
        if self.own.random() < 0.15:
            self._cancel(comm, element)

    def ring(self, comm):
        shared, status = self.shared, MPI.Status()
        element, n, shift = self._types.element(shared), shared.choice(_LENGTHS), shared.randrange(comm.size)
        dest, source = comm.rank + shift, comm.rank - shift
        if shared.random() < 0.5:
            dest, source = dest % comm.size, source % comm.size
        dest, source = (rank if 0 <= rank < comm.size else PROC_NULL for rank in (dest, source))
        (buffer, spec), tag = self._simple(element, n), self.step * 64
        if self.own.random() < 0.4:
            comm.Sendrecv_replace(spec, dest, tag, source, tag, status)
        else:
            sent, (buffer, spec) = spec, self._simple(element, n + self.own.choice((0, 0, 2)))
            comm.Sendrecv(sendbuf=sent, dest=dest, sendtag=tag, recvbuf=spec, source=source, status=status)
        self._receipt("Sendrecv", buffer, spec)(status)

    def copy(self, comm):
        shared, ranks, me = self.shared, range(comm.size), comm.rank
        family = shared.choice(("Bcast", "Gather", "Scatter", "Allgather", "Alltoall", "Alltoall"))
        has_w = family == "Alltoall" and (comm.size > 1 or _IS_MPICH)  # Open MPI misreads one rank's displacements
        form = "" if family == "Bcast" else shared.choice(("", "v", "w" if has_w else "v"))
        root, unit = shared.randrange(comm.size), shared.choice((1, 2, 4, 6))
        in_place, same = shared.random() < 0.25, shared.randrange(4)
        # Open MPI can miscopy a rank's own block between two derived datatypes, beyond 64 KiB.
        element = self._types.element(shared, may_be_large=_IS_MPICH or in_place or family == "Bcast")
        lengths = [[unit * (shared.randrange(4) if form else same) for _ in ranks] for _ in ranks]
        if in_place and family == "Alltoall":  # and no block is empty, or Open MPI's Ialltoallw hangs
            lengths = [[lengths[min(i, j)][max(i, j)] or unit for j in ranks] for i in ranks]
        many = functools.partial(self._blocks, form, element, unit)
        if family == "Alltoall":
            sides = IN_PLACE if in_place else many(lengths[me]), many([row[me] for row in lengths])
            return self._collective(comm, family + form, sides)
        if family in ("Bcast", "Allgather"):  # Open MPI hangs if ranks cut these into datatypes of different sizes
            each = divisor(shared, unit)
            common = self._types.nested(shared, element, each) if _IS_MPICH and form else None  # or extents, for MPICH
            many = functools.partial(self._blocks, form, element, unit, each=each, datatype=common)
            own = self._blocks("", element, unit, [lengths[0][me if family == "Allgather" else 0]], each)
        elif _IS_MPICH or form:
            own = self._simple(element, lengths[0][me])
        else:  # Open MPI's tree buffers blocks in the rank's own datatype, so its extents must not interleave
            own = self._blocks("", element, unit, [lengths[0][me]])
        if family == "Bcast":
            return self._collective(comm, family, [own], root)
        if family == "Allgather":
            return self._collective(comm, family + form, (IN_PLACE if in_place else own, many(lengths[0])))
        sides = (IN_PLACE if in_place else own, many(lengths[0])) if me == root else (own, None)
        return self._collective(comm, family + form, sides if family == "Gather" else sides[::-1], root)

    def reduce(self, comm):
        shared, me = self.shared, comm.rank
        name = shared.choice(("Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter", "Reduce_scatter_block"))
        dtype = np.dtype(shared.choice(list(_OPERATIONS)))
        op, datatype = getattr(MPI, shared.choice(_OPERATIONS[dtype.name])), MPI.Datatype.fromcode(dtype.char)
        n, root, in_place = shared.choice((1, 5, 300, 20_000)), shared.randrange(comm.size), shared.random() < 0.3
        counts = [shared.choice((0, 1, n)) if name == "Reduce_scatter" else n for _ in range(comm.size)]
        total, kept = (sum(counts), counts[me]) if "scatter" in name else (n, n)
        in_place &= name != "Reduce" or me == root

        def side(length, count):
            buffer = self._buffer([(0, length, datatype)], dtype)
            return buffer, [buffer.array, count, datatype]

        whole = n if name == "Reduce_scatter_block" else total
        sides = [IN_PLACE, side(total, whole)] if in_place else [side(total, whole), side(kept, kept)]
        if name == "Reduce" and me != root:
            sides[1] = None
        # MPI leaves undefined the rest of a buffer that was scattered in place, and the first rank's exclusive scan.
        undefined = (0, n) if name == "Exscan" and not me else (kept, total if in_place else kept)
        rest = {"Reduce": (op, root), "Reduce_scatter": (counts, op)}.get(name, (op,))
        self._collective(comm, name, sides, *rest, undefined=[each * dtype.itemsize for each in undefined])

    def neighbours(self, comm):
        shared, ranks = self.shared, range(comm.size)
        if shared.random() < 0.5:  # MPIs disagree on the order in a periodic axis of one or two ranks
            graph = comm.Create_cart([comm.size, 1], [comm.size > 2 and shared.random() < 0.5, False])
        else:
            edges = [(i, j) for i in ranks for j in ranks if shared.random() < 0.6]
            shared.shuffle(edges)
            inward, outward = [i for i, j in edges if j == comm.rank], [j for i, j in edges if i == comm.rank]
            graph = comm.Create_dist_graph_adjacent(inward, outward)
        family, form = shared.choice(
            [("allgather", ""), ("allgather", "v"), *(("alltoall", f) for f in ("", "v", "w"))]
        )
        element, unit, same = self._types.element(shared), shared.choice((1, 2, 6)), shared.randint(1, 3)
        lengths = [[unit * (shared.randrange(4) if form else same) for _ in ranks] for _ in ranks]

        def length(source, dest):
            return lengths[max(source, 0)][max(dest, 0) if family == "alltoall" else 0]

        def many(blocks):  # Open MPI checks the count of a rank without neighbours too
            return self._blocks(form, element, unit, blocks if blocks or form else [unit * same])

        sent = [length(comm.rank, rank) for rank in graph.outedges]
        send = many(sent) if family == "alltoall" else self._simple(element, length(comm.rank, 0))
        receive = many([length(rank, comm.rank) for rank in graph.inedges])
        self._collective(graph, f"Neighbor_{family}{form}", (send, receive))
        self._unfinished.append(graph.Free)

    def _send(self, comm, element, message, must_return, rounds):
        """Return a function that sends, and returns a request and what follows its completion, if there is one."""
        _, dest, tag, n = message
        if n is None:
            return lambda: (comm.isend(("pickled", tag), dest, tag), lambda status: None)
        names = ["Isend", "Isend", "Issend", "Ibsend", "Bsend", "Send_init", "Ssend_init"]
        names += [] if must_return else ["Send", "Send", "Ssend", "Rsend", "Irsend", "Rsend_init"]
        name, (buffer, spec) = self.own.choice(names + ["Bsend_init"] * (rounds == 1)), self._simple(element, n)
        start = self._starter(getattr(comm, name), name, spec, dest, tag)

        def send():
            buffer.refill(late=self.own.random() < 0.1)
            request = start()
            return buffer.refill() if request is None else (request, lambda status: buffer.refill())

        return send

    def _receive(self, comm, element, source, tag, message, may_block):
        own, (sender, _, _, n) = self.own, message
        if n is None:
            return lambda: self._see("recv", comm.recv(None, source, tag))
        # MPICH may overrun a short buffer or give no error, and Open MPI overruns it with a rank's message to itself.
        may_truncate = may_block and not _IS_MPICH and sender != comm.rank and n > 1 and n * element.size < 2000
        if may_truncate and own.random() < 0.25:
            return functools.partial(self._truncate, comm, *self._simple(element, own.randrange(1, n)), source, tag)
        names = ["Irecv", "Irecv", "Recv_init", *("Recv", "Probe", "Iprobe", "Mprobe", "Improbe") * may_block]
        name, (buffer, spec) = own.choice(names), self._simple(element, n + own.choice((0, 0, 1, 6)))
        done = self._receipt(f"{name} of {n} x {element.size} bytes", buffer, spec)
        if name in ("Irecv", "Recv_init"):
            start = self._starter(getattr(comm, name), name, spec, source, tag)
            return lambda: (start(), done)

        def receive():
            status, found = MPI.Status(), name == "Recv"
            while not found:
                found = getattr(comm, name)(source, tag, status)
            if name != "Recv":
                self._see(name, (status.source, status.tag, status.Get_count(element)))
            if name == "Improbe":
                return found.Irecv(spec), done
            found.Recv(spec, status) if name == "Mprobe" else comm.Recv(spec, source, tag, status)
            return done(status)

        return receive

    def _truncate(self, comm, buffer, spec, source, tag):
        """MPI does not say what a receive that is too short holds, but the bytes around it must be intact."""
        try:
            comm.Recv(spec, source, tag)
        except MPI.Exception as error:
            self._see("truncation", error.Get_error_class())
        content, (_, count, datatype) = buffer.read(), spec
        zeros = [np.zeros(count * datatype.size, np.uint8), MPI.PACKED]
        MPI.COMM_SELF.Sendrecv(zeros, 0, 0, [content[buffer.start :], count, datatype])
        self._see("around a truncated message", content)
        buffer.refill()

    def _cancel(self, comm, element):
        (buffer, spec), status = self._simple(element, 6), MPI.Status()
        request = comm.Irecv(spec, self.own.choice((ANY_SOURCE, 0)), self.step * 64 + 63)
        request.Cancel()
        request.Wait(status)
        self._see("Cancel", (status.Is_cancelled(), bool(request)))
        self._see("after Cancel", buffer.read())

    def _collective(self, comm, name, sides, *rest, undefined=(0, 0)):
        """Each side is a buffer with its specification, IN_PLACE or None. A request may outlast later steps."""
        persistent = [f"{name}_init"] * _has_persistent_collectives()
        self.title = name = self.shared.choice([name, name, name, f"I{name.lower()}", f"I{name.lower()}", *persistent])
        buffers, where = [side[0] for side in sides if isinstance(side, tuple)], self._where("")
        specs = [side[1] if isinstance(side, tuple) else side for side in sides]
        start = self._starter(getattr(comm, name), name, *specs, *rest)

        def done(status=None):
            for buffer in buffers:
                content = buffer.read()
                if isinstance(sides[-1], tuple) and buffer is sides[-1][0]:
                    content[buffer.start + undefined[0] : buffer.start + undefined[1]] = 0
                self._seen.append((f"{where}{'in place' * any(each is IN_PLACE for each in sides)}", content))
                buffer.refill(late=self._placing.random() < 0.1)

        ways = _WAYS[:3] if name in persistent else _WAYS  # MPICH's Testall fails on a persistent collective
        for _ in range(self.shared.randrange(2)):
            request = start()
            done() if request is None else self._complete([(request, done)], ways)
        if (request := start()) is None:
            done()
        else:
            self._unfinished.insert(0, lambda: self._complete([(request, done)], ways))

    def _starter(self, method, name, *arguments):
        if not name.endswith("_init"):
            return functools.partial(method, *arguments)
        request = method(*arguments)
        self._unfinished.append(request.Free)
        return lambda: request.Start() or request

    def _complete(self, pending, ways=_WAYS):
        """Complete (request, function) pairs in one of MPI's ways. Note the results in order, whichever came first."""
        self.own.shuffle(pending)
        requests, first, seen = [request for request, _ in pending], len(self._seen), {}
        way = self.own.choice(ways)
        while len(seen) < len(pending):
            statuses = [MPI.Status() for _ in requests]
            if way in ("Wait", "Test"):
                indices = [len(seen)] * (getattr(requests[len(seen)], way)(statuses[0]) is not False)
            elif way.endswith("all"):
                indices = range(len(requests)) if getattr(Request, way)(requests, statuses) is not False else ()
            elif way.endswith("some"):
                indices = getattr(Request, way)(requests, statuses)
            elif way == "Waitany":
                indices = [Request.Waitany(requests, statuses[0])]
            else:
                index, is_done = Request.Testany(requests, statuses[0])
                indices = [index] * is_done
            for index, status in zip(indices, statuses, strict=False):
                assert index not in seen, self._where(f"{way} gave a request twice")
                pending[index][1](status)
                seen[index], self._seen[first:] = self._seen[first:], []
        self._seen += [(f"{where}, by {way}", value) for index in sorted(seen) for where, value in seen[index]]
        self._see(f"requests after {way}", list(map(bool, requests)))

    def _finish(self):
        """Complete the collectives, and see that nothing was written after its call had completed."""
        while self._unfinished:
            self._unfinished.pop(0)()
        for where, buffer in self._buffers:
            self._seen.append((where, zlib.crc32(buffer.read())))
        self._buffers.clear()
        self._types.free()

    def _receipt(self, name, buffer, spec):
        def done(status):
            self._see(name, (status.source, status.tag, status.Get_count(spec[2]), status.Get_count(MPI.BYTE)))
            self._see(name, buffer.read())
            buffer.refill()

        return done

    def _simple(self, element, n):
        count, datatype = self._types.message(self.own, element, n)
        buffer = self._buffer([(0, count, datatype)])
        return buffer, [buffer.array, count, datatype]

    def _blocks(self, form, element, unit, lengths, each=None, datatype=None):
        """Return a buffer and its specification, with a block of each length. `unit` divides them all."""
        own = self.own
        if form == "w":
            parts = [self._types.message(own, element, n) for n in lengths]
            spans = [(kind.true_extent + max(count - 1, 0) * kind.extent + 15) // 16 for count, kind in parts]
            starts = [16 * start for start in scattered(own, spans)]
            lowest = max([0, *(kind.true_lb for _, kind in parts)])
            offsets = [start + lowest - kind.true_lb for start, (_, kind) in zip(starts, parts, strict=True)]
            buffer = self._buffer([(offset, *part) for offset, part in zip(offsets, parts, strict=True)])
            return buffer, [buffer.array, [count for count, _ in parts], offsets, [kind for _, kind in parts]]
        each = each or (1 if own.random() < 0.3 else divisor(own, unit))
        if datatype is None:
            datatype = element if each == 1 and own.random() < 0.7 else self._types.nested(own, element, each)
        counts = [n // each for n in lengths]
        if not form:
            buffer = self._buffer([(0, sum(counts), datatype)])
            return buffer, [buffer.array, counts[0], datatype]
        starts = scattered(own, counts)
        buffer = self._buffer([(at * datatype.extent, n, datatype) for at, n in zip(starts, counts, strict=True)])
        return buffer, [buffer.array, counts, starts, datatype]

    def _buffer(self, blocks, values=None):
        kit = self._kit if self._placing.random() < self._on_gpu else _HOST
        buffer = Buffer(kit, self.own, blocks, self._placing.random() < 0.15 and kit.on_gpu, values)
        self._buffers.append((self._where("a buffer, later"), buffer))
        return buffer

    def _where(self, what):
        return f"seed {self._seed}, step {self.step}, {self.title}: {what}"

    def _see(self, what, value):
        self._seen.append((self._where(what), value))
