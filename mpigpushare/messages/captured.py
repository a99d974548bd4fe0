"""An exchange on a stream that is being captured. Like the plan whose work the graph gets, it is collective."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..calls import graphs, operands
from ..calls.graphs import Graph
from ..collectives.captured import under_capture
from ..collectives.engine import Engine
from ..errors import Error, agreed
from ..transport import program
from . import headers
from .calls import Messages
from .entries import Entry, Exchange
from .plan import Pairing
from .transfer import Peers


def exchange(
    engine: Engine, messages: Messages, name: str, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any
) -> None:
    _capture(engine, messages, name, sends, lambda handle: receives, stream)


def sendrecv(engine: Engine, messages: Messages, send: Entry, source: Any, stream: Any) -> Any:
    """Send, and receive a new array like the one that is sent."""
    x, out, user_stream = send[0], None, 0

    def receives(handle: int) -> Sequence[Entry]:
        nonlocal out, user_stream
        like, user_stream = operands.read(engine.membership, x, handle), handle
        out = engine.worker.results.new_for_graph(like, like.shape, handle, stream is None).array
        return ((out, source, send[2]),)

    _capture(engine, messages, "sendrecv", (send,), receives, stream)
    return LIBRARIES[type(x)].adopt(out, x, user_stream)


def _capture(
    engine: Engine,
    messages: Messages,
    name: str,
    sends: Sequence[Entry],
    make_receives: Callable[[int], Sequence[Entry]],
    stream: Any,
) -> None:
    worker, peers = engine.worker, Peers(range(engine.membership.world.size), headers.IN_GROUP)
    graph: Graph
    handle = 0

    def read() -> Exchange:
        nonlocal graph, handle
        receives = make_receives(worker.streams.resolve(stream, [each[0] for each in sends]))
        found = messages.reader.read(peers, sends, receives, stream, name == "exchange")
        handle = worker.streams.resolve(stream, [each[0] for each in (*sends, *receives)])
        graph = engine.captures.graph_for(name, [each.array for each in (*found.sends, *found.receives)], handle)
        return found

    with engine.session(), graphs.session(worker), contextlib.ExitStack() as owned:
        pairing = Pairing(engine, under_capture("exchange"), read)
        with engine.captures.setting_up(name, pairing.accesses) as gpus:
            neighbours = pairing.connect(gpus, owned)
        if not neighbours.fits:
            raise agreed(Error(f"this {name} has too many messages to be captured in a CUDA graph; split it in two"))
        graph.hold(worker, pairing.arrays)
        graph.owned[worker].push(owned.pop_all())
        graph.add(program.joined(neighbours.phases), handle)
