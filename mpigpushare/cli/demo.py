"""Build a table, allreduce over the ranks, check the result and time it."""

import argparse
import statistics
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UnreachableError
from . import libraries, order

if TYPE_CHECKING:
    from ..group import Group

_COUNT = 1 << 20
_WARM_UP, _CALLS = 4, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the demo has no flags."""


def main(arguments: argparse.Namespace) -> int:
    from mpi4py import MPI

    from ..group import Group

    with Group() as group:

        def say(line: str) -> None:
            if group.rank == 0:
                print(line, flush=True)

        library = libraries.load("auto", group.device)
        say(_introduction(group, library))
        say(f"\n{group.topology}\n")

        # Every rank can read every other's array through a table, with no copy.
        mine = group.empty((1,), "int32", memory="device" if library.device else "host")
        library.wrap(mine)[...] = 100 + group.rank
        library.synchronize()
        table = group.share(mine)
        group.barrier()
        say("Each rank wrote 100 + its rank into an array of its own. Rank 0 reads them through the table:")
        for rank in table.ranks if group.rank == 0 else ():
            say(f"  table[{rank}] {_entry(table, rank, library)}")
        group.barrier()
        table.close()

        x = library.upload(order.addend(group.rank, _COUNT))
        y = library.empty((_COUNT,), np.dtype("float32"))
        times = []
        for _ in range(_WARM_UP + _CALLS):
            start = time.perf_counter()
            group.allreduce(x, out=y)
            library.synchronize()
            times.append(time.perf_counter() - start)
        expected = order.total(group, _COUNT)
        wrong = MPI.COMM_WORLD.allreduce(int(np.count_nonzero(library.download(y) != expected)))
        seconds = MPI.COMM_WORLD.allreduce(statistics.median(times[_WARM_UP:]), MPI.MAX)
        say(f"\nallreduce of {_COUNT:,} float32 ({expected.nbytes >> 20} MiB): {seconds * 1e6:,.0f} us a call")
        if wrong:
            say(f"WRONG: {wrong:,} elements differ from NumPy's sum. Please report this.")
            return 1
        how = "in rank order" if group.node is group else "of each node's ranks, and then of the nodes, in order"
        say(f"Correct: every rank has the same bits as NumPy's sum {how}.")
    return 0


def _introduction(group: "Group", library: libraries.ArrayModule) -> str:
    ranks = f"{group.size} ranks" if group.size > 1 else "1 rank (for more: mpiexec -n 4 mpigpushare demo)"
    if library.device:
        return f"{ranks}, with {library.name} arrays on the GPU."
    reason = "neither CuPy nor PyTorch is installed for the GPU" if group.device else "there is no GPU"
    return f"{ranks}, with NumPy arrays, since {reason}."


def _entry(table: Any, rank: int, library: libraries.ArrayModule) -> str:
    try:
        value = library.download(library.wrap(table[rank]))[0]
    except UnreachableError as error:
        return f"cannot be mapped: {error}"
    return f"holds {value}, in the memory of {table.owner(rank) or 'the host'}"
