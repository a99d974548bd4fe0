"""`Bsend_init` on a GPU array under Open MPI before 5.0.11, which sends old data if it starts a request again."""

import operator

from mpi4py import MPI

from .direct import host
from .methods import Arguments, Method
from .original import Original, assign
from .staging import StagedCall

NAME = "Bsend_init"
_VENDOR, _VERSION = MPI.get_vendor()
RESTARTS_ARE_WRONG = _VENDOR == "Open MPI" and _VERSION < (5, 0, 11)

_init, _free = Original(MPI.Comm, NAME).function, Original(MPI.Request, "Free").function


class RenewedSend(StagedCall):
    """Each start after the first is that of a new request. The program may have freed its communicator and datatype."""

    def __init__(self, method: Method, comm: MPI.Comm, arguments: Arguments, as_pointers: bool) -> None:
        dest, tag = (operator.index(arguments.get(name, 0)) for name in ("dest", "tag"))
        self._datatypes: list[MPI.Datatype] = []
        super().__init__(method, comm, arguments, as_pointers)
        self._arguments = MPI.Comm(comm), host.hold(arguments["buf"], self._datatypes), dest, tag
        self._was_started = False

    def start(self, request: MPI.Request) -> None:
        if self._was_started and self.nbytes:
            keeps_comm = _init(*self._arguments)
            _free(request)  # first, so that Open MPI gives the new one the same handle if it can
            assign(request, _init(*self._arguments))
            _free(keeps_comm)
        self._was_started = True
        super().start(request)

    def close(self) -> None:
        host.free(self._datatypes)
        super().close()
