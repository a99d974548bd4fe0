"""How a SharedArray travels through multiprocessing: as a reference, which holds the memory while it is on its way.

  1. The sender finishes its GPU work, and makes a grant that its receiver will revoke.
  2. The receiver claims the memory, and then revokes that grant.

For the sender's own memory the grant is of that memory. For another's it keeps a claim of the sender's, beside which
the receiver can claim the memory even if its exporter has revoked it.
"""

import contextlib
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ..cuda import driver
from ..errors import Error, LaunchError, StaleHandleError
from ..node import process
from ..settings import log
from . import deferred, exports, ledger, prompt
from .array import SharedArray, SharedLayout
from .handle import finish_work
from .imports import Claim
from .ledger import Ticket
from .offer import OfferEntry, check_usable, nothing, refuse_in_child_of_rank


class _Reference(NamedTuple):
    hold: Ticket
    source: Ticket
    layout: SharedLayout


class _Unopened(SharedArray):
    """Raises at each use why it could not be opened. An error in unpickling would kill a pool's worker, and hang it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise type(self._error)(*self._error.args)

    def __repr__(self) -> str:
        return f"<SharedArray that could not be opened: {self._error}>"


def _send(array: SharedArray) -> tuple[Any, ...]:
    refuse_in_child_of_rank("a SharedArray")
    memory, keep = array._memory, array._keep
    if array._view.on_gpu:
        driver.refuse_if_forked()
    finish_work([memory.gpu] if memory and memory.gpu else [])
    prompt.start()
    if not memory or not array.nbytes:
        source = hold = exports.grant(nothing(array.owner))
    elif memory.imported:
        assert isinstance(keep, Claim)
        source = keep.ticket
        hold = exports.grant(nothing(None), Claim(source, even_revoked=True, is_prompt=True))
    else:
        if isinstance(keep, Claim):
            keep = keep.keep  # else an array that goes to and fro would keep every earlier one
        source = hold = exports.grant(memory, None if memory.is_prompt else keep)
    ledger.expect_receipt(hold)
    offset = array.ptr - memory.ptr if memory and array.nbytes else 0
    return _receive, (_Reference(hold, source, SharedLayout.of(array._view, offset)),)


def _receive(reference: _Reference) -> SharedArray:
    try:
        array = _open(reference)
        if not process.timeouts and not all(cleanup.is_finished for cleanup in deferred.due()):
            deferred.collect()  # there is no open Group whose calls would
    except (Error, OSError) as error:
        if isinstance(error, LaunchError):  # CuPy and PyTorch fail by themselves before they look at the array
            log.warning("cannot open a SharedArray: %s", str(error))
        return _Unopened(type(error)(*error.args))  # a traceback would keep the claim
    return array


def _open(reference: _Reference) -> SharedArray:
    check_usable(reference.source, "SharedArray")
    try:
        ledger.check_exporter(reference.source)
        claim = Claim(reference.source, even_revoked=True, is_prompt=True)
    finally:
        with contextlib.suppress(StaleHandleError):  # its sender has ended, or it has been opened before
            ledger.give_receipt(reference.hold)
    return OfferEntry(0, reference.layout).open(claim, claim.choose_gpu())


def register() -> None:
    for kind in SharedArray, _Unopened:
        ForkingPickler.register(kind, _send)
