"""Joining a Group: finding the node's ranks, giving each a GPU, and making their control page."""

import contextlib
import dataclasses
import functools
import numbers
import os
from typing import Any, NamedTuple

from .. import settings
from ..cuda import driver
from ..cuda.device import Device, Gpu
from ..errors import CudaError, LaunchError, MismatchError, is_agreed
from . import gpu_choice, process, segment, shutdown, watchdog
from .bootstrap import Bootstrap
from .control import MAX_RANKS, Control
from .mpi_bootstrap import MpiBootstrap
from .topology import Member, Verdicts

MAX_GROUPS = 256
_WHAT = "make the Group"

_pages: dict[str, tuple[str, int]] = {}
watchdog.services["page"] = _pages.get


class Options(NamedTuple):
    """The arguments of a Group."""

    device: Any
    timeout: float | None
    strict: bool
    wait: str


@dataclasses.dataclass
class Membership:
    """One rank's place in a Group."""

    options: Options
    overrides: settings.Overrides
    world: Bootstrap  # all ranks of the Group
    local: Bootstrap  # those on this node; `world` itself if that is all of them
    members: list[Member]  # by Group rank
    ranks: list[int]  # the Group ranks on this node, in order
    verdicts: Verdicts
    control: Control
    gpu: Gpu | None
    key: str  # names the Group on this node

    @property
    def neighbours(self) -> list[Member]:
        return [self.members[rank] for rank in self.ranks]

    @property
    def member(self) -> Member:
        return self.members[self.world.rank]

    @property
    def is_time_sliced(self) -> bool:
        """Whether other processes are known to take turns with this one on its GPU."""
        device = self.member.device
        return bool(device and not self.member.mps and len(process.users[device.uuid]) > 1)

    @functools.cached_property
    def ordinal(self) -> int:
        """That of this rank's GPU, or -1."""
        return self.gpu.ordinal if self.gpu else -1

    def on_node(self) -> "Membership":
        """Return this rank's place in the Group of its node's ranks."""
        if self.local.size == self.world.size:
            return self
        members, ranks = self.neighbours, list(range(self.local.size))
        return dataclasses.replace(self, world=self.local, members=members, ranks=ranks)

    @property
    def name(self) -> str:
        return f"rank {self.world.label}"

    def take_gpu(self, gpu: Gpu) -> None:
        """Give a rank that has joined without one a GPU, for messages. The other ranks do not hear of it."""
        self.gpu = gpu
        self.members[self.world.rank] = self.member._replace(device=gpu.device, mps=bool(gpu.attribute("MPS_ENABLED")))

    def need_gpu(self) -> Gpu:
        """Return this rank's GPU, or raise with the reason why it has none."""
        if self.gpu:
            return self.gpu
        reason = driver.absence() or "its Group was made with device=None"
        raise CudaError(f"rank {self.world.label} on {process.me.host} has no GPU: {reason}")

    def gpu_in_use(self) -> Gpu | None:
        return self.gpu if self.gpu and self.gpu.in_use() else None


class _Introduction(NamedTuple):
    """What a rank tells the others first."""

    process: process.Identity
    node_token: str
    gpus: gpu_choice.Preference
    choices: dict[str, object]


def join(comm: Any, options: Options) -> Membership:
    """Join the ranks of a Bootstrap, which the Membership then owns, or of an MPI communicator.

    Collective. A failure on one rank raises on all, and leaves nothing behind.
    """
    if process.forked:
        raise LaunchError("a Group cannot be made after a fork")
    timeout = options.timeout if is_timeout(options.timeout) else process.DEFAULT_TIMEOUT
    if isinstance(comm, Bootstrap):
        shutdown.install(type(comm))
        world, comm.timeout = comm, timeout
    else:
        gpu_choice.look_before_mpi()
        stock = MpiBootstrap.of(comm, timeout)
        shutdown.install(MpiBootstrap)
        world = duplicate = stock.duplicate()
        duplicate.prime(stock)
    process.world_rank, local = world.world_rank, world
    try:
        introductions: list[_Introduction] = world.confirm(lambda: _introduce(options, world.label), _WHAT)
        _compare_choices(world, introductions)
        if len({each.node_token for each in introductions}) > 1:
            local = world.node()
            if local.size == world.size:
                local.close()
                local = world
        if local is not world and isinstance(world, MpiBootstrap):
            world.prepare_parting()
        return _settle_in(options, world, local, introductions)
    except Exception as error:
        if is_agreed(error) or isinstance(error, MismatchError):  # else peers' messages may be on their way
            local.close()
            world.close()
        raise


def is_timeout(timeout: object) -> bool:
    """Say whether a value is one that a Group takes for its timeout."""
    return timeout is None or (isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e9)


def _introduce(options: Options, label: int) -> _Introduction:
    settings.configure_logging()
    if not is_timeout(options.timeout):
        raise ValueError(f"timeout must be a positive number of seconds or None, not {options.timeout!r}")
    if options.wait not in ("auto", "kernel", "stream"):
        raise ValueError(f"wait must be 'auto', 'kernel' or 'stream', not {options.wait!r}")
    if len(watchdog.looks) >= MAX_GROUPS:
        raise ValueError(f"a process can have {MAX_GROUPS} open Groups; close those that are no longer needed")
    watchdog.start()
    choices = {"strict": bool(options.strict), "wait": options.wait, **settings.overrides()._asdict()}
    return _Introduction(process.me, process.node_token, gpu_choice.preference(options.device, label), choices)


def _compare_choices(world: Bootstrap, introductions: list[_Introduction]) -> None:
    first = introductions[0].choices
    for label, each in zip(world.labels, introductions, strict=True):
        if each.choices != first:
            raise MismatchError(
                f"strict, wait and the MPIGPUSHARE_* variables must be the same on every rank: "
                f"rank {world.labels[0]} has {first}, but rank {label} has {each.choices}"
            )


def _settle_in(options: Options, world: Bootstrap, local: Bootstrap, introductions: list[_Introduction]) -> Membership:
    """Take a GPU and the node's control page, and remember what that has shown of the other processes."""
    ranks = list(range(world.size)) if local is world else local.gather(world.rank, _WHAT)
    neighbours = [introductions[rank] for rank in ranks]
    process.node_token = min(each.node_token for each in neighbours)
    preferences = [each.gpus for each in neighbours]
    gpu, key = gpu_choice.choose(preferences, local.rank), os.urandom(8).hex()
    page: segment.Segment | None = None
    control: Control

    def take_place() -> tuple[int, Device | None, bool, str]:
        nonlocal page
        if local.size > MAX_RANKS:
            raise ValueError(f"a Group can have {MAX_RANKS} ranks on a node, and this one has {local.size}")
        if local.rank == 0:
            page, fd = segment.create(*Control.page_bytes(local.size))
            _pages[key] = ("", fd)
        return ranks[0], gpu.device if gpu else None, bool(gpu and gpu.attribute("MPS_ENABLED")), key

    def attach() -> None:
        nonlocal control
        mapped = page or _fetch_page(world, ranks[0], neighbours[0].process, keys[ranks[0]])
        labels, peers = [world.labels[rank] for rank in ranks], [each.process for each in neighbours]
        control = Control(mapped, local.rank, labels, peers, world.timeout)
        undo.callback(control.health.stop, "the Group could not be made")
        control.health.start()

    with contextlib.ExitStack() as undo:
        try:
            leaders, devices, mps, keys = zip(*world.confirm(take_place, _WHAT), strict=True)
            world.confirm(attach, "map the control page")
        finally:
            if offered := _pages.pop(key, None):
                os.close(offered[1])
        undo.pop_all()

    nodes = {leader: node for node, leader in enumerate(sorted(set(leaders)))}
    members = list(map(Member, (each.process for each in introductions), map(nodes.__getitem__, leaders), devices, mps))
    world.health = local.health = control.health
    process.gpu, process.timeouts[control.health] = gpu or process.gpu, world.timeout
    if isinstance(world, MpiBootstrap):
        process.joined_by_mpi.update(each.process for each in members)
    for other in members:
        process.on_this_node[other.process] = is_near = other.node == nodes[ranks[0]]
        if other.device and is_near:
            process.users[other.device.uuid].add(other.process)
    gpu_choice.warn(preferences, [members[rank] for rank in ranks], control.health.labels, local.rank)
    overrides = settings.overrides()
    return Membership(options, overrides, world, local, members, ranks, Verdicts(), control, gpu, keys[ranks[0]])


def _fetch_page(world: Bootstrap, leader: int, owner: process.Identity, key: str) -> segment.Segment:
    try:
        return segment.adopt(watchdog.request(owner, "page", key, world.timeout)[1])
    except ConnectionError as error:
        raise LaunchError(
            f"rank {world.label} cannot reach rank {world.labels[leader]}, which {world.medium} puts on the same node "
            f"({error}). Run a node's ranks as one user and in one network namespace"
        ) from None
