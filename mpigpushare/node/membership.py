"""Joining a Group: finding the node's ranks, giving each a GPU, and making their control page."""

import contextlib
import dataclasses
import numbers
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import settings
from ..cuda import device as cuda_device
from ..cuda import driver
from ..cuda.device import Gpu
from ..errors import CudaError, LaunchError, MismatchError, name_ranks
from . import launcher, process, segment, shutdown, watchdog
from .control import MAX_RANKS, Control
from .messages import Messenger
from .topology import Member, Verdicts, Wish, spread

if TYPE_CHECKING:
    from mpi4py import MPI

MAX_GROUPS = 256

_pages: dict[str, tuple[str, int]] = {}
watchdog.services["page"] = _pages.get


class Options(NamedTuple):
    device: Any
    timeout: float | None
    strict: bool
    wait: str


@dataclasses.dataclass
class Membership:
    """One rank's place in a Group."""

    options: Options
    overrides: settings.Overrides
    world: Messenger  # all ranks of the Group
    local: Messenger  # those on this node
    members: list[Member]  # by Group rank
    ranks: list[int]  # the Group ranks on this node, in order
    verdicts: Verdicts
    control: Control
    gpu: Gpu | None

    @property
    def neighbours(self) -> list[Member]:
        return [self.members[rank] for rank in self.ranks]

    def on_node(self) -> "Membership":
        """Return this rank's place in the Group of its node's ranks."""
        if self.local.size == self.world.size:
            return self
        members, ranks = self.neighbours, list(range(self.local.size))
        return dataclasses.replace(self, world=self.local, members=members, ranks=ranks)

    def need_gpu(self) -> Gpu:
        if self.gpu:
            return self.gpu
        reason = driver.absence() or "its Group was made with device=None"
        raise CudaError(f"rank {self.world.rank} on {process.me.host} has no GPU: {reason}")

    def gpu_in_use(self) -> Gpu | None:
        return self.gpu if self.gpu and self.gpu.in_use() else None


def join(comm: "MPI.Intracomm | None", options: Options) -> Membership:
    """Collective. A failure on one rank raises on all, and leaves nothing behind."""
    from mpi4py import MPI

    if process.forked or MPI.Is_finalized() or not MPI.Is_initialized():
        raise LaunchError("a Group needs MPI: it cannot be made before MPI_Init, after MPI_Finalize or after a fork")
    shutdown.install()
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"comm must be an MPI.Intracomm that this rank belongs to, not {comm!r}")
    launcher.check()
    timeout = options.timeout if is_timeout(options.timeout) else process.DEFAULT_TIMEOUT
    with contextlib.ExitStack() as undo:
        stock = MPI.Intracomm(comm)  # a subclass's methods might come back here
        duplicate, request = stock.Idup()
        Messenger(stock, timeout).complete(request, "make the Group", duplicate)
        world = Messenger(duplicate, timeout)
        undo.callback(world.close)
        local = Messenger(MPI.Intracomm(duplicate.Split_type(MPI.COMM_TYPE_SHARED, world.rank)), timeout)
        undo.callback(local.close)
        ranks = local.gather(world.rank, "make the Group")

        introductions = world.confirm(lambda: _introduce(options, ranks), "make the Group")
        wishes, leaders, identities, choices = zip(*introductions, strict=True)
        if differing := [rank for rank, choice in enumerate(choices) if choice != choices[0]]:
            raise MismatchError(
                f"strict, wait and the MPIGPUSHARE_* variables must be the same on every rank: "
                f"rank 0 has {choices[0]}, but {name_ranks(differing[:1])} has {choices[differing[0]]}"
            )
        device = spread([wishes[rank] for rank in ranks])[local.rank]
        gpu = next((gpu for gpu in cuda_device.visible() if gpu.device == device), None) if device else None
        node = sorted(set(leaders)).index(ranks[0])
        members = world.confirm(
            lambda: Member(process.me, node, device, bool(gpu and gpu.attribute("MPS_ENABLED"))), "make the Group"
        )
        control = _make_control(world, local, ranks, [identities[rank] for rank in ranks], undo)
        undo.pop_all()

    world.health = local.health = control.health
    process.gpu, process.timeouts[control.health] = gpu or process.gpu, timeout
    for other in members:
        process.on_this_node[other.process] = other.node == node
        if other.device and other.node == node:
            process.users[other.device.uuid].add(other.process)
    return Membership(options, settings.overrides(), world, local, members, ranks, Verdicts(), control, gpu)


def is_timeout(timeout: object) -> bool:
    return timeout is None or (isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e9)


def _introduce(options: Options, ranks: list[int]) -> tuple[Wish, int, process.Identity, dict[str, object]]:
    settings.configure_logging()
    if not is_timeout(options.timeout):
        raise ValueError(f"timeout must be a positive number of seconds or None, not {options.timeout!r}")
    if options.wait not in ("auto", "kernel", "stream"):
        raise ValueError(f"wait must be 'auto', 'kernel' or 'stream', not {options.wait!r}")
    if len(ranks) > MAX_RANKS:
        raise ValueError(f"a Group can have {MAX_RANKS} ranks on a node, and this one has {len(ranks)}")
    if len(watchdog.looks) >= MAX_GROUPS:
        raise ValueError(f"a process can have {MAX_GROUPS} open Groups; close those that are no longer needed")
    watchdog.start()
    choices = {"strict": bool(options.strict), "wait": options.wait, **settings.overrides()._asdict()}
    wish, started = _wish(options.device), launcher.detect()
    if started and started.local_size > len(ranks):
        wish = wish._replace(first=started.local_rank)
    return wish, ranks[0], process.me, choices


def _wish(choice: object) -> Wish:
    if choice is None:
        return Wish((), None)
    devices = tuple(gpu.device for gpu in cuda_device.visible())
    if isinstance(choice, str) and choice == "auto":
        used = cuda_device.already_used() or process.gpu
        return Wish(devices, used.device if used else None)
    if isinstance(choice, bool) or not isinstance(choice, numbers.Integral):
        raise TypeError(f"device must be 'auto', a GPU's ordinal or None, not {choice!r}")
    if int(choice) not in range(len(devices)):
        from mpi4py import MPI

        seen = driver.absence() or f"it sees {len(devices)}"
        raise ValueError(f"rank {MPI.COMM_WORLD.Get_rank()} on {process.me.host} has no GPU {choice}: {seen}")
    return Wish(devices, devices[int(choice)])


def _make_control(
    world: Messenger,
    local: Messenger,
    ranks: list[int],
    peers: list[process.Identity],
    undo: contextlib.ExitStack,
) -> Control:
    made: list[Any] = []
    key = os.urandom(8).hex()

    def create() -> str:
        if local.rank == 0:
            page, fd = segment.create(Control.page_bytes(local.size))
            made.append(page)
            _pages[key] = ("", fd)
        return key

    def attach() -> None:
        try:
            page = (
                made[0] if made else segment.adopt(watchdog.request(peers[0], "page", keys[ranks[0]], world.timeout)[1])
            )
        except ConnectionError as error:
            raise LaunchError(
                f"rank {world.rank} cannot reach rank {ranks[0]}, which MPI puts on the same node ({error}). "
                "Run a node's ranks as one user and in one network namespace"
            ) from None
        control = Control(page, local.rank, ranks, peers, world.timeout)
        made.append(control)
        undo.callback(control.health.stop, "the Group could not be made")
        control.health.start()

    try:
        keys = world.confirm(create, "make the control page")
        world.confirm(attach, "map the control page")
    finally:
        if offered := _pages.pop(key, None):
            os.close(offered[1])
    control: Control = made[-1]
    return control
