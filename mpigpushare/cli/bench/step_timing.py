"""Timing one step of one contender, and checking its result."""

import contextlib
from typing import Any

from . import comm_workloads, message_workloads, step_peers, steps, timing, variants, workloads
from .cases import Case
from .checking import Checker
from .results import StepRow
from .rig import Rig, UnavailableError
from .workloads import FLOAT, WARM_UP_CALLS, Setting

_WORKLOADS = {**workloads.WORKLOADS, **message_workloads.WORKLOADS, **comm_workloads.WORKLOADS}
_LEAST_CALLS = 16  # where a size has too few lengths or counts, they come round again


def measure(rig: Rig, checker: Checker, name: str, step: str, size: int) -> StepRow:
    """Collective. What fails on one rank raises on all."""
    case, peer = Case("allreduce", FLOAT.name, "sum", size, True, rig.comm.size), name != steps.OURS
    if case.count < (least := max(steps.ARRAYS, 4 * case.ranks)):
        raise UnavailableError(f"steps need at least {least * FLOAT.itemsize} bytes")
    any_order = peer or steps.STEPS[step].comm  # what `Comm` stages, MPI reduces
    with contextlib.ExitStack() as stack:
        contender = rig.together(lambda: step_peers.PEERS[name](rig, case, stack) if peer else _ours(rig, step))
        setting = rig.together(lambda: Setting(rig, case, contender, stack))
        source = rig.library.address(setting.x)
        inputs = checker.fill(case, source, seed=0, any_order=any_order)
        workload = rig.together(lambda: _WORKLOADS[step](setting))
        if workload.total:
            timed, result = timing.mean(rig, workload.call, workload.total), None
        else:
            warm_up = 1 if peer else WARM_UP_CALLS
            timing.mean(rig, workload.call, warm_up)
            most = workload.distinct and max(_LEAST_CALLS, workload.distinct - warm_up - 1)
            timed = timing.measure(rig, "alone", workload.call, most_calls=most)
            inputs = checker.fill(case, source, seed=1, any_order=any_order)
            rig.together(workload.before_check)
            result = rig.together(workload.call)
        wrong = checker.count_differences(workload.expected(result, [2 * pattern for pattern in inputs]))
    return StepRow(step, name, peer, size, timed.seconds * 1e6, timed.calls, wrong)


def _ours(rig: Rig, step: str) -> Any:
    chosen = steps.STEPS[step]
    return variants.drop_in_communicator(rig, direct=chosen.direct) if chosen.comm else rig.group
