"""Handle: a picklable name for an array, or a list or dict of them, which any process of the node can open."""

from collections.abc import Iterable
from typing import Any

from ..cuda import driver
from ..cuda.device import Gpu
from ..errors import Error
from ..node import alone, process, waiting
from . import deferred, ledger
from .imports import Claim
from .offer import Offer, Sealed


class Handle:
    """A picklable name for what `export` or `Group.export` was given. Take one only from a process that you trust.

    The memory lives until `release` has been called and the last view is gone.
    """

    def __init__(self, offer: Offer, gpus: set[Gpu] | None = None) -> None:
        """`gpus` are given where it belongs to no Group. Their work is finished whenever it is pickled."""
        self._offer, self._label = Sealed(offer), f"{offer.label} in {offer.owner or 'host memory'}"
        self._gpus, self._is_prompt = gpus, gpus is not None

    def __repr__(self) -> str:
        return f"<Handle to {self._label}>"

    def __getstate__(self) -> dict[str, Any]:
        if self._gpus is not None:  # host memory may have been given to a GPU since
            finish_work(filter(None, {*self._gpus, alone.gpu_for(None)}))
        return {**vars(self), "_gpus": None}

    def open(self) -> Any:
        """Map the memory, in any process of the exporter's user and node, the exporter included.

        It uses the GPU of the process's newest Group, if it has had one.

        Returns:
            A `SharedArray`, or a list or dict of them.

        Raises:
            StaleHandleError: The handle was released, or its exporter has ended.
            UnreachableError: It is from another node, or there is no route to its GPU.
            Error: It is damaged.
        """
        offer: Offer = self._offer.open("Handle")
        deferred.collect()
        ledger.check_exporter(offer.tickets[0])
        is_prompt = self._is_prompt or process.world_rank is None
        claims = [Claim(ticket, is_prompt=is_prompt) for ticket in offer.tickets]
        return offer.open(claims, [claim.choose_gpu() for claim in claims])

    def release(self) -> None:
        """End the offer. Views that are already open stay valid.

        Raises:
            Error: This process is not the exporter.
        """
        offer: Offer = self._offer.open("Handle")
        if offer.tickets[0].process != process.me:
            raise Error("only the exporter can release a Handle; an importer just drops its views")
        offer.revoke()
        deferred.collect()


def finish_work(gpus: Iterable[Gpu]) -> None:
    """Wait for the work on every stream. The thread that pickles is seldom the one that has queued it."""
    for gpu in gpus:
        if not driver.absence():  # else this process was forked, and the work is its parent's
            waiting.for_gpu(gpu, process.timeout())
