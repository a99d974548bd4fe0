"""Running one piece of an mpi4py program twice: on stock mpi4py with NumPy, and on Comm with a kit's arrays."""

import numpy as np
import pytest

from tests.support import kits


class Player:
    """What the piece gets: a communicator, and arrays whose final values are compared."""

    def __init__(self, comm, kit):
        self.comm, self.kit, self.rank, self.size = comm, kit, comm.rank, comm.size
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.last = self.size - 1
        self.seen, self._arrays = [], []

    def put(self, array):
        self._arrays.append(self.kit.put(array))
        return self._arrays[-1]

    def data(self, *shape, dtype="float64"):
        """Small whole numbers, so that the order of a reduction does not show."""
        return self.put(np.random.default_rng([self.rank, len(self._arrays)]).integers(0, 6, shape).astype(dtype))

    def blank(self, *shape, dtype="float64"):
        return self.put(np.full(shape, 77 + self.rank).astype(dtype))

    def see(self, *values):
        """Note arrays as they are now, and other values."""
        self.seen += [self.kit.get(each) if isinstance(each, self.kit.array_type) else each for each in values]

    def play(self, piece):
        piece(self)
        self.see(*self._arrays)
        return self.seen


def compare(piece, comm, kit):
    import mpigpushare as mgs

    try:
        expected = Player(comm, kits.by_name("numpy")).play(piece)
    except NotImplementedError:  # an MPI from before the call was standard: Comm must say the same
        with pytest.raises(NotImplementedError):
            Player(mgs.Comm(comm), kit).play(piece)
        return
    comm.Barrier()
    found = Player(mgs.Comm(comm), kit).play(piece)
    assert expected
    np.testing.assert_equal(found, expected)


def each_of(pieces):
    """Parametrize `piece` over a dict, or over a list of functions."""
    named = pieces if isinstance(pieces, dict) else {piece.__name__: piece for piece in pieces}
    return pytest.mark.parametrize("piece", named.values(), ids=list(named))


def complete_by_testing(requests):
    """Open MPI's own Waitall can spin for ever on a request that has already failed."""
    from mpi4py import MPI

    while not MPI.Request.Testall(requests):
        pass
