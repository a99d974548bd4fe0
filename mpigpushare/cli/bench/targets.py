"""The figures that mpigpushare must reach, and whether some runs reach them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .cases import COLLECTIVES, KIB, MIB, format_size
from .results import GPU_PER_RANK, HOST, MPS, TIME_SLICED, Machine, Row, Run, by_machine
from .steps import CUBE_BYTES, GROUP_BYTES, OURS, RESULT_BYTES, of_peers

# What is judged: its wording, and whether its bound is the least (or else the most) that will do.
_MEASURES = {
    "speed-up": ("{:.2f}x", True),
    "copy bandwidth": ("{:.1%}", True),
    "float32's bandwidth": ("{:.1%}", True),
    "time": ("{:.1f} us", False),
    "CPU time": ("{:.1f} us", False),
    "added to the step": ("{:.1%}", False),
    "own memory": ("{:.1f} MiB", False),
    "table time": ("{:.2f} ms", False),
    "relative time": ("{:.2f}x", False),
    "step time": ("{:.2f} ms", False),
    "added time": ("{:.2f} ms", False),
}
_FASTEST = "the fastest peer"
_STEP_WORDING = {
    "speed-up": "speed-up over {}",
    "relative time": "time relative to {}",
    "added time": "time beyond that of {}",
    "step time": "time",
}


@dataclass(frozen=True)
class Target:
    """A bound on a sum out of place. Ranks that share a GPU all share the same one."""

    placements: tuple[str, ...]
    variant: str | None
    size: int
    measure: str
    bound: float
    mode: str = "alone"
    collective: str = "allreduce"
    dtype: str = "float32"
    rival: str | None = None  # by default the fastest peer
    ranks: int | None = 4
    wait: str | None = "auto"


@dataclass(frozen=True)
class StepTarget:
    """A bound on a step with default settings. Its rival is a peer, the fastest one or a step, in the same run."""

    placements: tuple[str, ...]
    step: str
    size: int
    measure: str
    bound: float
    rival: str | None = None
    ranks: int = 4
    wait: str = "auto"
    nodes: int = 1


_SLICED, _MPS, _ONE_GPU, _HOST = (TIME_SLICED,), (MPS,), (TIME_SLICED, MPS), (HOST,)
_TINY, _SMALL, _LARGE, _HUGE = 4 * KIB, 256 * KIB, 16 * MIB, 256 * MIB
_SIZES = (_TINY, _SMALL, _LARGE, _HUGE)

_CALL_TARGETS = (
    *(Target(_SLICED, "shared", size, "speed-up", 4) for size in _SIZES),
    Target(_SLICED, "shared", _HUGE, "copy bandwidth", 0.85),
    Target(_SLICED, "plan", _TINY, "speed-up", 15),
    Target(_SLICED, "plan", _SMALL, "speed-up", 7),
    Target(_SLICED, "plan", _LARGE, "speed-up", 20),
    Target(_SLICED, "plan", _HUGE, "copy bandwidth", 0.92),
    Target(_SLICED, "ordinary", _TINY, "speed-up", 10),
    Target(_SLICED, "ordinary", _SMALL, "speed-up", 5),
    Target(_SLICED, "ordinary", _LARGE, "speed-up", 20),
    Target(_SLICED, "ordinary", _HUGE, "copy bandwidth", 0.90),
    Target(_SLICED, "plan", _TINY, "added to the step", 0.15, mode="after-kernel"),
    Target(_SLICED, "ordinary", _TINY, "added to the step", 0.15, mode="after-kernel"),
    *(
        Target(_MPS, "plan", size, "speed-up", bound, mode=mode)
        for mode in ("alone", "queued")
        for size, bound in zip(_SIZES, (1, 1, 1.4, 1.7), strict=True)
    ),
    Target(_MPS, "ordinary", _TINY, "speed-up", 1, rival="nccl"),
    Target(_MPS, "ordinary", _SMALL, "speed-up", 1, rival="nccl"),
    Target(_MPS, "ordinary", _LARGE, "speed-up", 1.2),
    Target(_MPS, "ordinary", _HUGE, "speed-up", 1.65),
    Target(_MPS, "plan", _TINY, "speed-up", 1.5, mode="queued", wait="kernel"),
    Target(_MPS, "plan", _SMALL, "speed-up", 1.1, mode="queued", wait="kernel"),
    Target(_MPS, "plan", _LARGE, "speed-up", 1.5, wait="kernel"),
    Target(_MPS, "plan", _HUGE, "speed-up", 1.7, wait="kernel"),
    Target(_MPS, "ordinary", _TINY, "speed-up", 1, rival="nccl", wait="kernel"),
    Target(_MPS, "ordinary", _SMALL, "speed-up", 1, rival="nccl", wait="kernel"),
    Target(_MPS, "ordinary", _LARGE, "speed-up", 1.2, wait="kernel"),
    Target(_MPS, "ordinary", _HUGE, "speed-up", 1.7, wait="kernel"),
    Target(_MPS, "plan", _TINY, "CPU time", 6, mode="queued", wait="kernel"),
    Target(_ONE_GPU, "ordinary", _TINY, "CPU time", 20, mode="queued"),
    *(
        Target(_ONE_GPU, "plan", _HUGE, "float32's bandwidth", 0.90, dtype=dtype)
        for dtype in ("float16", "bfloat16", "float64", "int32")
    ),
    *(Target(_ONE_GPU, "ordinary", _HUGE, "copy bandwidth", 0.70, collective=name) for name in COLLECTIVES),
    *(Target(_ONE_GPU, "ordinary", _LARGE, "speed-up", 1, collective=name, rival="mpi") for name in COLLECTIVES),
    *(Target(_SLICED, "comm", size, "speed-up", 10, rival="mpi") for size in (_TINY, _LARGE)),
    *(Target(_MPS, "comm", size, "speed-up", 1.3, rival="mpi") for size in (_TINY, _LARGE)),
    Target(_HOST, "shared", 64 * MIB, "speed-up", 3, rival="mpi", ranks=2),
    Target(_HOST, "ordinary", 64 * MIB, "speed-up", 1, rival="mpi", ranks=2),
    Target(_HOST, "shared", _TINY, "time", 20, ranks=2),
    Target((*_ONE_GPU, GPU_PER_RANK), None, 0, "table time", 10, ranks=8, wait=None),
    Target((*_ONE_GPU, GPU_PER_RANK, HOST), None, 0, "own memory", 128, ranks=None, wait=None),
)

# Where, the step, the measure, the rival, and the bound at each of _SIZES.
_STEP_BOUNDS = (
    (_SLICED, "new-length", "relative time", "repeated", (1.15, 1.15, 1.15, 1.15)),
    (_MPS, "new-length", "relative time", "repeated", (1.5, 1.5, 1.5, 1.5)),
    (_MPS, "new-length", "speed-up", "nccl", (1, 1, 1.5, 1.5)),
    (_SLICED, "new-counts", "relative time", "same-counts", (1.2, 1.2, 1.2, 1.2)),
    (_MPS, "new-counts", "relative time", "nccl", (1.25, 1.25, None, None)),
    (_MPS, "new-counts", "speed-up", "nccl", (None, None, 1.7, None)),
    (_SLICED, "temporary", "relative time", "repeated", (1.6, 1.6, 1.6, 1.6)),
    (_MPS, "temporary", "relative time", "nccl", (1.15, 1.15, None, None)),
    (_MPS, "temporary", "speed-up", "nccl", (None, None, 1.3, 1)),
    (_SLICED, "allocator", "relative time", "repeated", (1.1, 1.1, 1.1, 1.1)),
    (_MPS, "allocator", "relative time", "repeated", (1.5, 1.5, 1.1, 1.1)),
    (_SLICED, "list", "relative time", "one-array", (1.4, 1.4, 1.4, 1.4)),
    (_MPS, "list", "speed-up", "nccl", (1, 1, 1, 1)),
    (_MPS, "list-plan", "relative time", "one-array-plan", (1.5, 1.5, 1.5, 1.5)),
    (_MPS, "halo", "speed-up", _FASTEST, (1, 1, None, None)),
    (_MPS, "halo", "relative time", _FASTEST, (None, None, 1.15, None)),
    (_MPS, "halo-plan", "speed-up", _FASTEST, (1.5, 1.4, None, None)),
    (_MPS, "halo-plan", "relative time", _FASTEST, (None, None, 1.1, None)),
    (_SLICED, "halo", "speed-up", _FASTEST, (1, 1, 1, None)),
    (_SLICED, "halo-temporary", "speed-up", _FASTEST, (1, 1, 1, None)),
    (_SLICED, "halo-plan", "speed-up", _FASTEST, (1.6, 1, 1.5, None)),
    (_ONE_GPU, "started", "relative time", "repeated", (1.5, 1.5, 1.5, None)),
    (_ONE_GPU, "comm-halo", "relative time", "staged", (1.3, 1.3, 1.3, None)),
    (_ONE_GPU, "direct-halo", "relative time", "mpi", (1.3, 1.3, 1.6, None)),
    (_ONE_GPU, "direct-iallreduce", "relative time", "direct-allreduce", (2, 2, 2, None)),
    (_ONE_GPU, "comm-transpose", "relative time", "transpose", (1.5, 1.5, 1.5, None)),
)

TARGETS: tuple[Target | StepTarget, ...] = (
    *_CALL_TARGETS,
    *(
        StepTarget(placements, step, size, measure, bound, rival)
        for placements, step, measure, rival, bounds in _STEP_BOUNDS
        for size, bound in zip(_SIZES, bounds, strict=True)
        if bound
    ),
    StepTarget(_ONE_GPU, "kept-results", RESULT_BYTES, "relative time", 2, "dropped-results"),
    StepTarget(_ONE_GPU, "second-group", GROUP_BYTES, "step time", 10),
    StepTarget(_ONE_GPU, "faces", CUBE_BYTES, "relative time", 2, "flat-faces"),
    StepTarget(_ONE_GPU, "faces-plan", CUBE_BYTES, "relative time", 2, "flat-faces-plan"),
    StepTarget(_ONE_GPU, "comm-split", GROUP_BYTES, "added time", 0.5, "mpi-split"),
    StepTarget(_HOST, "new-length", 8 * KIB, "relative time", 2, "repeated", ranks=2),
    StepTarget(_HOST, "new-counts", 8 * KIB, "relative time", 2, "same-counts", ranks=2),
    *(
        StepTarget(placements, "repeated", size, "speed-up", 1, rival, nodes=2)
        for placements, rival in ((_ONE_GPU, "staged"), (_ONE_GPU, "two-level"), (_HOST, "mpi"))
        for size in (_SMALL, _LARGE)
    ),
)


class Verdict(NamedTuple):
    where: str
    what: str
    needs: str
    reached: str  # empty if it was not measured
    outcome: str


class _Figure(NamedTuple):
    value: float
    note: str = ""
    wrong: bool = False


def judge(runs: list[Run]) -> Iterator[Verdict]:
    """Judge each target on each machine that measured it, by the worst of that machine's runs."""
    machines = by_machine(runs)
    for target in TARGETS:
        wording, at_least = _MEASURES[target.measure]
        what, needs = (
            _describe(target),
            f"{'at least' if at_least else 'at most'} {wording.format(target.bound)}",
        )
        sign, measured = 1 if at_least else -1, False
        for machine, its_runs in machines.items():
            fitting = [run for run in its_runs if target.wait in (None, run.wait)]
            figures = [figure for run in fitting for figure in _figures(target, run, its_runs)]
            if not figures or not _applies(target, machine):
                continue
            value, note, wrong = min(figures, key=lambda figure: (not figure.wrong, sign * figure.value))
            met, measured = not wrong and sign * value >= sign * target.bound, True
            reached = wording.format(value) + note + ", with wrong results" * wrong
            yield Verdict(
                f"{machine.ranks} ranks, {machine.placement}",
                what,
                needs,
                reached,
                "met" if met else "MISSED",
            )
        if not measured:
            where = f"{target.ranks or 'any'} ranks, {' or '.join(target.placements)}"
            yield Verdict(where, what, needs, "", "not measured")


def _applies(target: Target | StepTarget, machine: Machine) -> bool:
    nodes = target.nodes if isinstance(target, StepTarget) else 1
    if (isinstance(target, StepTarget) or target.variant) and (machine.gpus > 1 or machine.nodes != nodes):
        return False
    return machine.placement in target.placements and target.ranks in (None, machine.ranks)


def _describe(target: Target | StepTarget) -> str:
    if isinstance(target, StepTarget):
        nodes = f" on {target.nodes} nodes" if target.nodes > 1 else ""
        what = _STEP_WORDING[target.measure].format(target.rival)
        return f"step {target.step} {format_size(target.size)}{nodes}: {what}"
    if not target.variant:
        return target.measure
    rival = f" over {target.rival or _FASTEST}" if target.measure == "speed-up" else ""
    call = f"{target.variant} {target.collective} {target.dtype} {format_size(target.size)} {target.mode}"
    wait = "" if target.wait == "auto" else f", wait={target.wait}"
    return f"{call}{wait}: {target.measure}{rival}"


def _figures(target: Target | StepTarget, run: Run, runs: list[Run]) -> Iterator[_Figure]:
    return _step_figures(target, run) if isinstance(target, StepTarget) else _call_figures(target, run, runs)


def _step_figures(target: StepTarget, run: Run) -> Iterator[_Figure]:
    rows = {(row.step, row.name): row for row in run.steps if row.size == target.size}
    if not (row := rows.get((target.step, OURS))):
        return
    if not target.rival:
        yield _Figure(row.time_us / 1e3, "", bool(row.wrong))
        return
    peers = [each for each in rows.values() if each.peer and each.step == of_peers(target.step)]
    named = [each for each in peers if target.rival in (_FASTEST, each.name)]
    if rival := min(named, key=lambda each: each.time_us, default=rows.get((target.rival, OURS))):
        ours, theirs = row.time_us, rival.time_us
        value = {"speed-up": theirs / ours, "relative time": ours / theirs, "added time": (ours - theirs) / 1e3}
        note = f" ({ours:,.1f} us; {rival.name if rival.peer else rival.step} {theirs:,.1f})"
        yield _Figure(value[target.measure], note, bool(row.wrong or rival.wrong))


def _call_figures(target: Target, run: Run, runs: list[Run]) -> Iterator[_Figure]:
    if not target.variant:
        value = run.table_ms if target.measure == "table time" else run.own_memory_mib
        if value is not None:
            yield _Figure(value)
    for row in _rows(target, run, target.dtype):
        if row.name == target.variant:
            value, note = _value(target, row, run, runs)
            if value is not None:
                yield _Figure(value, note, bool(row.wrong))


def _value(target: Target, row: Row, run: Run, runs: list[Run]) -> tuple[float | None, str]:
    match target.measure:
        case "speed-up":
            rivals = [
                (peer.time_us, other.name_of(peer))
                for other in runs
                for peer in _rows(target, other, target.dtype)
                if peer.peer and target.rival in (None, peer.name)
            ]
            if rivals:
                time_us, name = min(rivals)
                return time_us / row.time_us, f" ({row.time_us:,.1f} us; {name} {time_us:,.1f})"
        case "copy bandwidth":
            return row.copy_share, f" ({row.time_us:,.1f} us)"
        case "float32's bandwidth":
            for single in _rows(target, run, "float32"):
                if single.name == row.name:
                    return single.time_us / row.time_us, ""
        case "added to the step" if run.kernel_step_us:
            return (
                row.time_us / run.kernel_step_us - 1,
                f" ({row.time_us:,.1f} us; {run.kernel_step_us:,.1f} without)",
            )
        case "time":
            return row.time_us, ""
        case "CPU time":
            return row.cpu_us, ""
    return None, ""


def _rows(target: Target, run: Run, dtype: str) -> list[Row]:
    wanted = target.collective, dtype, target.size, target.mode
    return [
        row
        for row in run.rows
        if (row.collective, row.dtype, row.size, row.mode) == wanted and row.op in ("sum", None) and not row.in_place
    ]
