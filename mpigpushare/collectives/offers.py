"""Offering an array to the node's ranks, and the allgather of offers that makes a table."""

import contextlib
from typing import Any

from ..node.membership import Membership
from ..sharing import ledger
from ..sharing.handle import Offer
from ..sharing.table import Table
from . import operands
from .calls import Description
from .cluster import Cluster
from .engine import Engine, plain_call


def make(membership: Membership, node: Engine, x: Any) -> Offer:
    operand = operands.read(membership, x, node.lane.resolve(None, x))
    if (root := operand.library.root(x)) is not None:  # collectives need not wait to see it twice
        node.requests.loans.has_come_back(root)
    return Offer.make(operand.place, x, membership.gpu)


def share(engine: Engine | Cluster, node: Engine, x: Any) -> Table:
    """Collective, within a session. If it fails on one rank it raises on all, and nothing stays offered."""
    membership = engine.membership
    own: Offer
    table: Table
    with contextlib.ExitStack() as undo:

        def describe() -> Description:
            nonlocal own
            own = make(membership, node, x)
            undo.callback(ledger.revoke, own.ticket)
            return plain_call("share", own.layout.on_gpu)

        def claim() -> None:
            nonlocal table
            table = Table(membership, dict(zip(membership.ranks, gathered, strict=True)))
            undo.callback(table._drop)

        def on_node() -> None:
            if any(descriptions[rank].extra for rank in membership.ranks):
                node.set_up_gpus()
            membership.control.confirm(claim, "claim the table's entries")

        descriptions = engine.meet(describe)
        gathered = membership.local.gather(own, "share")
        if engine is node:
            on_node()
        else:
            membership.world.confirm(on_node, "share")
        undo.pop_all()
        return table
