"""Offering an array to the node's ranks, and the allgather of offers that makes a table."""

import contextlib
from typing import Any

from ..arrays import dtypes
from ..arrays.frameworks import LIBRARIES
from ..sharing import exports, ledger, registrations
from ..sharing.handle import Offer
from ..sharing.table import Table
from .agreement import Description
from .engine import Engine


def make(engine: Engine, x: Any) -> Offer:
    library = LIBRARIES[type(x)]
    place = exports.locate(library.read(x, engine.worker.streams.resolve(None, x)), engine.membership)
    dtypes.known(place.view.dtype)
    if (root := library.root(x)) is not None:  # collectives need not wait to see it twice
        registrations.has_come_back(root, place.view.ptr)
    return Offer.make(place, x, engine.membership.gpu)


def share(engine: Engine, x: Any) -> Table:
    """Build a table, within a session. If it fails on one rank it raises on all, and nothing stays offered."""
    membership = engine.membership
    own: Offer
    table: Table
    with contextlib.ExitStack() as undo:

        def describe() -> Description:
            nonlocal own
            own = make(engine, x)
            undo.callback(ledger.revoke, own.ticket)
            return Description("share", extra=own.layout.on_gpu)

        def claim() -> None:
            nonlocal table
            table = Table(membership, dict(zip(membership.ranks, gathered, strict=True)))
            undo.callback(table._drop)

        def on_node() -> None:
            if any(descriptions[rank].extra for rank in membership.ranks):
                engine.node.set_up_gpus()
            membership.control.confirm(claim, "claim the table's entries")

        descriptions = engine.meet(describe)
        gathered = membership.control.gather(own)
        if engine.node is engine:
            on_node()
        else:
            membership.world.confirm(on_node, "share")
        undo.pop_all()
        return table
