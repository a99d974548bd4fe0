"""The three ways in which the ranks' GPU work meets in a plan. Their values are constants, so a graph can replay them.

In kernels: every rank launches, and the blocks meet at a barrier on entry and on exit (kernels/slices.cu).

Last to arrive: every rank launches, and has its stream wait for its flag (kernels/stream_flags.cuh).

Stream flags: each pair of a fixed executor and a rank has a flag, a word in host memory.
  1. The rank's stream writes READY when its arrays are.
  2. The executor's stream waits for READY, and its kernel writes DONE when it has finished.
  3. The rank's stream waits for DONE.
Each wait tests one bit, so the watchdog can end all of them by setting both. There are two sets, for rounds of either
parity.

Each returns a rank's work in *phases*, equally many on every rank. On streams, a phase waits only for what the other
ranks queue in earlier ones.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cuda import steps
from ..cuda.steps import Step, WordOperation
from ..kernels import ARRIVE, CLEAR, DONE, ENTER, EVEN, GUARD, LEAVE, ODD, READY, RELEASE
from .channel import Channel

Phase = Sequence[Step | WordOperation]


class RoundSteps(NamedTuple):
    """One round of one rank."""

    copy_in: Sequence[Step]
    #: Takes a kernel's duties and where it meets the others; gives the launch of the round's tasks, if there is one.
    launch: Callable[[int, bytes], Sequence[Step]]
    copy_out: Sequence[Step]


def in_kernels(channel: Channel, rounds: Sequence[RoundSteps]) -> list[Phase]:
    sync = channel.barrier_sync
    return [
        [],
        [step for each in rounds for step in (*each.copy_in, *each.launch(ENTER | LEAVE, sync), *each.copy_out)],
    ]


def last_to_arrive(channel: Channel, rounds: Sequence[RoundSteps], parity: int | None = None) -> list[Phase]:
    """Work of one round is quicker if its `parity` is known, which in a graph of the user's it is not."""
    sync, flag = channel.sync(2 * channel.size), channel.flag(2 * channel.size, channel.rank)
    duties, bits = (ARRIVE | CLEAR | RELEASE, EVEN | ODD) if parity is None else (ARRIVE | RELEASE, (EVEN, ODD)[parity])
    phases: list[Phase] = []
    for copy_in, launch, copy_out in rounds:
        phases += [*copy_in, *launch(duties, sync)], [steps.wait_for_bit(flag, bits), *copy_out]
    return phases


def stream_flags(channel: Channel, rounds: Sequence[RoundSteps], executors: Sequence[int]) -> list[Phase]:
    """Each round is staged and handed over before the one before it is awaited.

    Time-sliced ranks then get through two rounds in each of their turns.
    """
    rank, size, flag = channel.rank, channel.size, channel.flag
    peers = [each for each in range(size) if each != rank and rank in executors]

    def hand_over(number: int) -> Phase:
        # An executor writes a flag to itself too. That tells the watchdog that it is waiting, and keeps its waits
        # behind its last kernel, which cleared the flags.
        ready = [steps.write(flag(number % 2 * size + each, rank), READY) for each in executors if size > 1]
        return [*rounds[number].copy_in, *ready] if number < len(rounds) else []

    phases = [hand_over(0)]
    for number, (_, launch, copy_out) in enumerate(rounds):
        row = number % 2 * size
        all_ready = [steps.wait_for_bit(flag(row + rank, each), READY) for each in peers]
        done = [steps.wait_for_bit(flag(row + each, rank), DONE) for each in executors if each != rank]
        kernel = launch(GUARD | RELEASE if size > 1 else 0, channel.sync(row + rank))
        phases += [*hand_over(number + 1), *all_ready, *kernel], [*done, *copy_out]
    return phases
