"""Offering an array to the node's ranks, and the allgather of offers that makes a table.

This serves `export` and `share`.
"""

import contextlib
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..cuda.device import Gpu
from ..sharing import exports, registrations
from ..sharing.exports import Place
from ..sharing.offer import Offer
from ..sharing.table import Table
from .agreement import Description
from .engine import Engine


def make(engine: Engine, x: Any) -> Offer:
    def locate(array: Any) -> tuple[Place, Gpu | None]:
        library = LIBRARIES[type(array)]
        place = exports.locate(library.read(array, engine.worker.streams.resolve(None, array)), engine.membership)
        if (root := library.root(array)) is not None:  # collectives need not wait to see it twice
            registrations.has_come_back(root, place.view.ptr)
        return place, engine.membership.gpu

    return Offer.make(x, locate)


def share(engine: Engine, x: Any) -> Table:
    """Build a table, within a session. If it fails on one rank it raises on all, and nothing stays offered."""
    membership = engine.membership
    own: Offer
    table: Table
    with contextlib.ExitStack() as undo:

        def describe() -> Description:
            nonlocal own
            own = make(engine, x)
            undo.callback(own.revoke)
            return Description("share", extra=own.owner is not None)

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
