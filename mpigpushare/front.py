"""What a program's call needs around the communication itself: autograd's record, and an order with other streams."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from . import jax_calls
from .arrays.frameworks import LIBRARIES, flattened
from .calls import crossing, gradients
from .calls.crossing import Crossing
from .calls.gradients import Rule
from .calls.operation import Operation
from .calls.request import Request, Requests
from .calls.streams import Captured
from .collectives.call import Call
from .collectives.engine import Engine
from .collectives.kinds import AUTOGRAD_ADJOINTS, COLLECTIVES, RAGGED, ROOTED, op_name, root_number
from .collectives.plan import Plan
from .collectives.ragged import ReturnCounts
from .collectives.reader import WITHOUT_ARRAYS
from .cuda import driver
from .messages import captured, headers
from .messages.calls import Messages
from .messages.entries import Entry, is_null
from .messages.transfer import Peers
from .tracing import traced

_ARRAY = operator.itemgetter(0)


class Front:
    """Each method does little more than pass the call on, unless it has a gradient or a Crossing."""

    def __init__(self, engine: Engine, whole: Engine, messages: Messages, requests: Requests) -> None:
        """`whole` is the engine of the Group that the user made."""
        self._engine, self._messages, self._requests = engine, messages, requests
        self._gpu, self._streams = engine.membership.gpu, engine.worker.streams
        self._call, self._exchange = traced(engine.call), traced(messages.exchange)
        self._sendrecv, self._context = traced(messages.sendrecv), engine.worker.context
        self._recv_new = traced(messages.recv_new)
        self.peers = Peers(range(whole.membership.world.size), headers.IN_GROUP)
        if engine is not whole:
            self.peers = Peers(whole.membership.ranks, headers.ON_NODE)

    def collective(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = None) -> Any:
        if self._requests.dropped:
            self._requests.note_dropped()
        if self._is_plain(x, out):
            return self._call(name, x, out, op, root, stream, counts)
        if jax_calls.takes_collective(name, x, out, stream):
            return jax_calls.collective(self._for_jax(), name, x, out, op, root, stream)
        try:
            found = name != "barrier" and self._crossing(flattened(x, out), stream)
            has_gradient = LIBRARIES[type(x)].needs_gradient(x)
        except Exception:  # the call will say what is wrong with its arguments, on every rank
            found, has_gradient = None, False
        if not found and not has_gradient:
            with self._context():
                return self._call(name, x, out, op, root, stream, counts)
        with contextlib.ExitStack() as ordered:
            try:
                own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
                stream = ordered.enter_context(found.around(stream)) if found else stream
            except Exception as error:
                with self._engine.session():
                    self._engine.refuse(error)
            with self._context():
                result = self._call(name, own_x, own_out, op, root, stream, counts)
        return self._recorded(name, op, x, out, result) if has_gradient else result

    def start(self, name: Any, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> Request:
        call = Call(str(name))
        try:
            x, out, op, root, counts = _arguments_of(name, x, out, op, root, counts)
        except Exception as error:
            call.problem = error
            with self._context():
                self._engine.start(call, x, out, op, root, stream, counts)
            if name not in (*COLLECTIVES, *WITHOUT_ARRAYS):
                raise
            return Request(self._requests, call, stream)
        if self._is_plain(x, out):
            self._engine.start(call, x, out, op, root, stream, counts)
            return Request(self._requests, call, stream)
        return self._start_ordered(call, _copied(x), _copied(out), op, root, stream, counts)

    def _start_ordered(self, call: Call, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> Request:
        found, has_gradient, own_x, own_out, own_stream = None, False, x, out, stream
        with contextlib.ExitStack() as ordered:
            try:
                found = None if call.name == "barrier" else self._crossing(flattened(x, out), stream)
                if has_gradient := gradients.are_needed(x):
                    own_x, own_out = gradients.detached(x, out)
                if found:
                    own_stream = ordered.enter_context(found.around(stream))
            except Exception as error:
                call.problem, found = error, None
            with self._context():
                self._engine.start(call, own_x, own_out, op, root, own_stream, counts)
        request = Request(self._requests, call, stream)
        request._crossing = found
        if has_gradient:
            request._record = functools.partial(self._recorded, call.name, op, x, out)
        return request

    def plan(self, make: Callable[[Any, Any], Plan], name: Any, x: Any, out: Any, op: Any) -> Plan:
        """`make` takes the x and the out of the plan itself. Each call has a gradient if x then needs one."""
        x, out = _copied(x), _copied(out)
        try:
            is_followed = gradients.can_be_needed(x)
            own_x, own_out = gradients.detached(x, out) if gradients.are_needed(x) else (x, out)
        except Exception as error:
            self._engine.refuse(error)
        plan = self.ordered(make(own_x, own_out), flattened(x, out))
        if is_followed:
            run = plan._run
            plan._run = lambda stream: self._recorded(name, op, x, out, run(stream), gradients.are_needed(x))
        return plan

    def ordered(self, plan: Plan, arrays: Sequence[Any]) -> Plan:
        """Have each call of a plan ordered with all the streams of its arrays. One that is queued does that itself."""
        if not plan.capturable:
            plan._run = functools.partial(self.on_stream, plan._run, crossing.distinct(self._gpu, arrays))
        return plan

    def on_stream(self, call: Callable[[Any], Any], arrays: Sequence[Any], stream: Any) -> Any:
        """Make a call on some arrays, which takes only its `stream`."""
        if not (found := self._crossing(arrays, stream)):
            return call(stream)
        with found.around(stream) as own_stream:
            return call(own_stream)

    def exchange(self, name: str, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any) -> Any:
        """Return the arrays received if they are new ones, as JAX's are."""
        arrays = [*map(_ARRAY, sends), *map(_ARRAY, receives)]
        try:
            if len({*map(type, arrays)}) == 1 and self._is_plain(arrays[0], None):
                self._exchange(name, self.peers, sends, receives, stream)
            elif name == "exchange" and jax_calls.takes_exchange(sends, receives):
                return jax_calls.exchange(self._for_jax(), sends, receives, stream)
            else:
                self._call_ordered(functools.partial(self._exchange, name, self.peers, sends, receives), arrays, stream)
            return None
        except Captured:
            if name not in ("exchange", "sendrecv"):
                raise
        captured.exchange(self._engine, self._messages, name, sends, receives, stream)
        return None

    def sendrecv(self, x: Any, out: Any, dest: Any, source: Any, tag: Any, stream: Any) -> Any:
        library = LIBRARIES[type(x)]
        if not library.is_known and jax_calls.takes_sendrecv(x):
            return jax_calls.sendrecv(self._for_jax(), x, out, dest, source, tag, stream)
        has_gradient = library.needs_gradient(x)
        own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
        if out is None and not is_null(source):
            call = functools.partial(self._sendrecv, "sendrecv", self.peers, (own_x, dest, tag), source)
            is_captured = False
            try:
                own_out = self._call_ordered(call, [own_x], stream)[0]
            except Captured:
                is_captured = True
            if is_captured:
                own_out = captured.sendrecv(self._engine, self._messages, (own_x, dest, tag), source, stream)
        else:
            self.exchange("sendrecv", ((own_x, dest, tag),), ((own_out, source, tag),), stream)
        return self._recorded("sendrecv", None, x, out, own_out) if has_gradient else own_out

    def recv_new(self, like: Any, source: Any, tag: Any, stream: Any) -> Any:
        call = functools.partial(self._recv_new, "recv", self.peers, (like, source, tag))
        return self._call_ordered(call, [like], stream)[0]

    def message(self, begin: Callable[[Peers, Entry, Any], Operation], entry: Entry, stream: Any) -> Request:
        """Start an isend or an irecv."""
        if self._is_plain(entry[0], None):
            return Request(self._requests, begin(self.peers, entry, stream), stream)
        transfer, found = self._call_ordered(functools.partial(begin, self.peers, entry), entry[:1], stream)
        request = Request(self._requests, transfer, stream)
        request._crossing = found
        return request

    def _call_ordered(
        self, call: Callable[[Any], Any], arrays: Sequence[Any], stream: Any
    ) -> tuple[Any, Crossing | None]:
        """Like `on_stream`, with the GPU's context current. Return the Crossing too."""
        found = self._crossing(arrays, stream)
        with found.around(stream) if found else contextlib.nullcontext(stream) as own_stream, self._context():
            return call(own_stream), found

    def _is_plain(self, x: Any, out: Any) -> bool:
        """Say quickly whether a call needs no gradient, no Crossing and no other context. Others may need none."""
        library = LIBRARIES[type(x)]
        if not library.is_known or (type(out) is not type(x) and out is not None):
            return False
        if library.has_gradients and library.needs_gradient(x):
            return False
        return not self._gpu or driver.current_context() == self._gpu.retained

    def _for_jax(self) -> jax_calls.Target:
        return jax_calls.Target(self._engine, self.collective, self.exchange)

    def _crossing(self, arrays: Sequence[Any], stream: Any) -> Crossing | None:
        return crossing.find(self._gpu, arrays, stream, self._streams.current)

    def _recorded(self, name: str, op: Any, x: Any, out: Any, result: Any, is_needed: bool = True) -> Any:
        """Return a call's result, or the program's own out in its place, with autograd's record."""
        if type(result) is tuple:  # with a ragged call's counts
            return self._recorded(name, op, x, out, result[0], is_needed), result[1]
        if result is None:
            return None
        rows = _rows_filled(result, out) if name in RAGGED and out is not None else None
        if out is not None:
            result = list(out) if isinstance(out, tuple) else out
        if is_needed:
            reduces = name in COLLECTIVES and COLLECTIVES[name].pattern.reduces
            size = self._engine.membership.world.size
            rule = Rule(name, op_name(op) if reduces else None, size, self._backward, AUTOGRAD_ADJOINTS)
            gradients.record(rule, x, result)
        return result if rows is None else LIBRARIES[type(result)].first_rows(result, rows)

    def _backward(self, name: str, x: Any, op: Any) -> Any:
        return self.collective(name, x, None, op, None, None)


def _arguments_of(name: Any, x: Any, out: Any, op: Any, root: Any, counts: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Check a collective's name, and drop the arguments that it does not have."""
    if not isinstance(name, str) or not (name in COLLECTIVES or name in WITHOUT_ARRAYS):
        raise ValueError(f"start takes {', '.join((*COLLECTIVES, *WITHOUT_ARRAYS))}, not {name!r}")
    if name in WITHOUT_ARRAYS:
        return None, None, None, None, None
    pattern = COLLECTIVES[name].pattern
    if type(counts) is ReturnCounts and not (pattern.ragged and pattern.gathers):
        raise ValueError(f"return_counts is for allgatherv, gatherv and alltoallv, not for {name}")
    return x, out, op if pattern.reduces else None, root_number(root) if name in ROOTED else None, counts


def _rows_filled(result: Any, out: Any) -> int | None:
    """Return those of a ragged call's result, if its out has more."""
    part, whole = flattened(result)[0], flattened(out)[0]
    return part.shape[0] if part is not whole and part.shape != whole.shape else None


def _copied(arrays: Any) -> Any:
    """The program may change its list as soon as the call has returned."""
    return list(arrays) if isinstance(arrays, list) else arrays
