"""GPU arrays in the objects of the lower-case methods, against mpi4py's own, which pickles them."""

import copyreg
import dataclasses
import pickle
import zlib

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.compat import objects, pickles
from mpigpushare.compat.direct import out_of_band
from tests.support.twins import each_of

pytestmark = pytest.mark.once
LENGTH = pickles.SMALLEST_BYTES // 4


@pytest.fixture
def ours(comm):
    return mgs.Comm(comm)


@pytest.fixture(scope="module")
def direct(comm):
    direct = mgs.Comm(comm.Dup(), direct=True)
    yield direct
    direct.Free()


@pytest.fixture
def pickled(gpu_kit, monkeypatch):
    """The sizes of the large GPU arrays that this rank has pickled."""
    sizes, cupy = [], gpu_kit.name == "cupy"
    kind = gpu_kit.array_type if cupy else gpu_kit.xp.TypedStorage

    def note(array):
        if (nbytes := array.nbytes if cupy else array._untyped_storage.nbytes()) >= pickles.SMALLEST_BYTES:
            sizes.append(nbytes)
        return array.__reduce__()

    def dump_as_usual(*arguments, dump=pickles._dump):
        with monkeypatch.context() as patch:
            patch.delitem(copyreg.dispatch_table, kind)
            return dump(*arguments)

    monkeypatch.setitem(copyreg.dispatch_table, kind, note)
    monkeypatch.setattr(pickles, "_dump", dump_as_usual)
    return sizes


def data(kit, seed, shape=(LENGTH,), dtype="float32"):
    return kit.put(np.random.default_rng(seed).integers(0, 6, shape).astype(dtype))


def described(kit, obj, seen=None):
    """Return all that a program can tell about an object, as plain values."""
    seen = {} if seen is None else seen
    if not isinstance(obj, kit.array_type | list | tuple | dict | Field | np.ndarray):
        return obj
    if id(obj) in seen:
        return "the same as", seen[id(obj)][0]
    seen[id(obj)] = len(seen), obj
    if isinstance(obj, np.ndarray):
        return obj.strides, obj.flags.writeable, obj.tolist()
    if not isinstance(obj, kit.array_type):
        parts = vars(obj).items() if isinstance(obj, Field) else obj.items() if isinstance(obj, dict) else obj
        return type(obj), [described(kit, part, seen) for part in parts]
    layout = obj.strides if kit.name == "cupy" else (obj.stride(), obj.storage_offset(), obj.requires_grad, obj.is_leaf)
    return type(obj), tuple(obj.shape), obj.dtype, str(obj.device), layout, zlib.crc32(kit.get(obj).tobytes())


@dataclasses.dataclass
class Field:
    """Reads its array while it is unpickled."""

    values: object
    first: float = -1

    def __setstate__(self, state):
        self.values, self.first = state["values"], float(state["values"][0])


def nested(kit, rank):
    shared = data(kit, rank)
    obj = {"a": [shared, (shared, rank)], "field": Field(data(kit, rank + 9)), "small": data(kit, rank, 3)}
    obj["host"], obj["itself"] = np.ones((200, 100), order="F"), obj
    return obj


def layouts(kit, rank):
    square = data(kit, rank, (256, 256))
    return [square.T, square[::2], square[100:], data(kit, rank, (0, 3)), data(kit, rank, ())]


def ragged(kit, rank):
    dtypes = ("bool", "float16", "complex64")[: 1 + rank % 3]
    return [data(kit, rank, 4 * LENGTH + rank, dtype) for dtype in dtypes]


OBJECTS = {"array": data, "nested": nested, "layouts": layouts, "ragged": ragged}
CALLS = {
    "bcast": lambda comm, obj: comm.bcast(obj, root=comm.size - 1),
    "gather": lambda comm, obj: comm.gather(sendobj=obj, root=comm.size - 1),
    "allgather": lambda comm, obj: comm.allgather(obj),
    "reduce": lambda comm, obj: comm.reduce(obj, lambda a, b: (a, b), comm.size - 1),
    "allreduce": lambda comm, obj: comm.allreduce(obj, op=lambda a, b: (a, b)),
}


@each_of(CALLS)
@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_a_collective_gives_what_mpi4py_does_and_pickles_no_array(comm, ours, gpu_kit, pickled, piece, make):
    obj = make(gpu_kit, comm.rank)
    found = piece(ours, obj)
    assert not pickled
    assert described(gpu_kit, [obj, found]) == described(gpu_kit, [obj, piece(comm, obj)])


@each_of(CALLS)
@pytest.mark.parametrize("holder", [0, -1])
def test_only_one_rank_has_arrays(comm, ours, gpu_kit, piece, holder):
    obj = nested(gpu_kit, comm.rank) if comm.rank == holder % comm.size else comm.rank
    assert described(gpu_kit, piece(ours, obj)) == described(gpu_kit, piece(comm, obj))


SUMS = {
    "floats": lambda kit, rank: data(kit, rank, (128, 128)),
    "integers": lambda kit, rank: data(kit, rank, dtype="int64"),
    "complex": lambda kit, rank: data(kit, rank, dtype="complex64"),
    "truths": lambda kit, rank: data(kit, rank, 4 * LENGTH, "bool"),
    "transposed": lambda kit, rank: data(kit, rank, (128, 256)).T,
    "mixed types": lambda kit, rank: data(kit, rank, dtype="float64" if rank else "float32"),
    "mixed shapes": lambda kit, rank: data(kit, rank, (2, LENGTH) if rank else LENGTH),
    "a number": lambda kit, rank: data(kit, rank) if rank else 2,
    "lists": lambda kit, rank: [data(kit, rank)],
}


@each_of(SUMS)
def test_sums(comm, ours, gpu_kit, piece):
    obj = piece(gpu_kit, comm.rank)
    found, expected = ([c.allreduce(obj), c.reduce(obj), c.reduce(obj, root=c.size - 1), obj] for c in (ours, comm))
    assert described(gpu_kit, found) == described(gpu_kit, expected)


@pytest.mark.size(2, 8)
def test_a_sum_of_like_arrays_is_one_buffer_call(comm, gpu_kit):
    class Counting(mgs.Comm):
        def Allreduce(self, *arguments):
            calls.append("Allreduce")
            super().Allreduce(*arguments)

        Gatherv = Bcast = None

    calls = []
    total = Counting(comm).allreduce(gpu_kit.put(np.ones(LENGTH)))
    assert calls == ["Allreduce"] and (gpu_kit.get(total) == comm.size).all()


@pytest.mark.parametrize("name", ["reduce", "allreduce"])
def test_operands_that_are_too_large_for_one_rank_are_pickled(comm, ours, gpu_kit, pickled, name, monkeypatch):
    monkeypatch.setattr(objects, "_MOST_OPERAND_BYTES", LENGTH)
    x = data(gpu_kit, comm.rank)
    found = CALLS[name](ours, x)
    assert pickled
    assert described(gpu_kit, found) == described(gpu_kit, CALLS[name](comm, x))


@pytest.mark.kits("torch")
@each_of({**CALLS, "sum": lambda comm, obj: comm.allreduce(obj[0]), "root's": lambda comm, obj: comm.reduce(obj[0])})
def test_tensors_keep_their_kind(comm, ours, gpu_kit, piece):
    torch, x = gpu_kit.xp, data(gpu_kit, comm.rank, 4 * LENGTH)
    obj = [x.clone().requires_grad_(), torch.nn.Parameter(x), x.bfloat16(), x[5:]]
    assert described(gpu_kit, piece(ours, obj)) == described(gpu_kit, piece(comm, obj))


@each_of({**CALLS, "sum": lambda comm, obj: comm.allreduce(obj)})
def test_a_call_follows_the_current_stream_and_is_complete_for_any(comm, ours, gpu_kit, piece):
    x, values = gpu_kit.put(np.zeros(LENGTH, "float32")), data(gpu_kit, comm.rank)
    expected = described(gpu_kit, piece(comm, values))
    gpu_kit.synchronize()
    with gpu_kit.use(stream := gpu_kit.new_stream()):
        gpu_kit.delay(0.03)
        gpu_kit.write(x, values)
        found = piece(ours, x)
    assert gpu_kit.is_idle(stream)
    assert described(gpu_kit, found) == expected


@each_of(CALLS)
def test_a_rank_that_cannot_make_arrays_has_all_pickle_them(comm, ours, gpu_kit, piece, monkeypatch):
    def fail(outline):
        raise MemoryError

    if comm.rank in (0, comm.size - 1):
        monkeypatch.setattr(pickles.Outline, "empty", fail)
    obj = nested(gpu_kit, comm.rank)
    assert described(gpu_kit, piece(ours, obj)) == described(gpu_kit, piece(comm, obj))


@each_of(CALLS)
@pytest.mark.parametrize("custom", ["functions", "loads on one rank", "protocol"])
def test_mpi4pys_pickle_can_be_customised(comm, ours, gpu_kit, piece, custom):
    obj = nested(gpu_kit, comm.rank)
    try:
        if custom == "functions":
            MPI.pickle.__init__(lambda x: pickle.dumps(x)[::-1], lambda data: pickle.loads(bytes(data)[::-1]))
        elif custom == "protocol":
            MPI.pickle.PROTOCOL = 2
        elif comm.rank == 0:
            MPI.pickle.__init__(loads=lambda data: pickle.loads(data))
        assert described(gpu_kit, piece(ours, obj)) == described(gpu_kit, piece(comm, obj))
    finally:
        MPI.pickle.__init__()


@each_of({**CALLS, "scan": lambda comm, obj: comm.scan(obj, lambda a, b: (a, b))})
def test_objects_without_large_gpu_arrays(comm, ours, kit, piece):
    for obj in (None, comm.rank, {"x": data(kit, comm.rank, 3)}, [list(range(50_000))], [[bytes(1 << 18)]]):
        assert described(kit, piece(ours, obj)) == described(kit, piece(comm, obj))


def test_a_plain_peer_takes_part_in_bcast_and_allgather_of_those(comm, ours, kit):
    mixed, obj = comm if comm.rank else ours, [list(range(1000))]
    assert mixed.bcast(obj) == obj and mixed.allgather(obj) == [obj] * comm.size


def test_bad_arguments_raise_as_in_mpi4py(comm, ours, gpu_kit):
    x = data(gpu_kit, 0)
    for call in (ours.bcast, ours.gather, ours.reduce):
        with pytest.raises(MPI.Exception):
            call(x, root=comm.size)
    with pytest.raises(TypeError, match="pickle"):
        ours.allgather([x, (each for each in ())])
    assert ours.allreduce(1) == comm.size


@pytest.mark.size(2, 8)
def test_an_intercommunicator_is_left_to_mpi4py(comm, ours, gpu_kit, pickled):
    local = ours.Split(min(comm.rank, 1))
    inter = local.Create_intercomm(0, ours, 0 if comm.rank else 1)
    x = gpu_kit.put(np.ones(LENGTH))
    assert (gpu_kit.get(inter.allreduce(x)) == inter.remote_size).all() and pickled
    assert len(inter.allgather(x)) == inter.remote_size
    assert inter.reduce(1, root=0 if comm.rank else MPI.ROOT) == (None if comm.rank else comm.size - 1)
    assert inter.gather(1, root=0 if comm.rank else MPI.ROOT) == (None if comm.rank else [1] * (comm.size - 1))
    inter.Free()
    local.Free()


def by_isend(receive):
    def exchange(comm, obj):
        request = comm.isend(obj, (comm.rank + 1) % comm.size, tag=3)
        received = receive(comm)
        request.wait()
        return received

    return exchange


def by_send(comm, obj):
    request = comm.irecv(bytearray(1 << 22), tag=3)
    comm.send(obj, dest=(comm.rank + 1) % comm.size, tag=3)
    return request.wait()


MESSAGES = {
    "sendrecv": lambda comm, obj: comm.sendrecv(obj, (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size),
    "recv": by_isend(lambda comm: comm.recv(tag=3)),
    "mprobe": by_isend(lambda comm: comm.mprobe(tag=3).recv()),
    "irecv": by_send,
}


@each_of(MESSAGES)
@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_a_direct_message_gives_what_mpi4py_does(comm, direct, gpu_kit, piece, make):
    obj = make(gpu_kit, comm.rank)
    assert described(gpu_kit, piece(direct, obj)) == described(gpu_kit, piece(comm, obj))


@pytest.mark.one_node
@pytest.mark.size(2, 8)
def test_only_a_direct_message_pickles_no_array(comm, ours, direct, gpu_kit, pickled):
    x = data(gpu_kit, comm.rank)
    MESSAGES["sendrecv"](direct, x)
    direct.send(x, MPI.PROC_NULL)
    assert not pickled
    MESSAGES["sendrecv"](comm if comm.rank else ours, x)
    assert pickled == [x.nbytes]


def test_an_array_without_room_is_pickled(comm, direct, gpu_kit, monkeypatch):
    def send(comm, array, dest, send=out_of_band.send):
        return None if array.nbytes > 4 * LENGTH else send(comm, array, dest)

    monkeypatch.setattr(out_of_band, "send", send)
    obj, exchange = [data(gpu_kit, comm.rank, 2 * LENGTH), data(gpu_kit, comm.rank)], MESSAGES["sendrecv"]
    assert described(gpu_kit, exchange(direct, obj)) == described(gpu_kit, exchange(comm, obj))


@pytest.mark.one_node
@pytest.mark.size(2, 8)
def test_a_receiver_without_memory_raises_and_frees_the_senders(comm, direct, gpu_kit, monkeypatch):
    def fail(outline):
        raise MemoryError

    def receive(ticket, out, receive=out_of_band.receive):
        receive(ticket, out)
        received.append(out)

    received, x = [], data(gpu_kit, 0)
    monkeypatch.setattr(pickles.Outline, "empty", fail)
    monkeypatch.setattr(out_of_band, "receive", receive)
    if comm.rank == 0:
        direct.send([x, x + 1], 1)
    elif comm.rank == 1:
        with pytest.raises(MemoryError):
            direct.recv(source=0)
        assert len(received) == 2
