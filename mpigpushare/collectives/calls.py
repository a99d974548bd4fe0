"""What a program's call needs around the communication itself: autograd's record, and an order with other streams."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.frameworks import flattened
from ..tracing import traced
from . import crossing, gradients
from .crossing import Crossing
from .engine import Engine
from .exchanges import Entry
from .gradients import Rule
from .plan import Plan
from .point_to_point import peers_of
from .requests import Request, Requests
from .table import COLLECTIVES, op_name


class Calls:
    """Each method does little more than pass the call on, unless it has a gradient or a Crossing."""

    def __init__(self, engine: Engine, requests: Requests) -> None:
        self._engine, self._requests, self._messages = engine, requests, requests.point_to_point
        self._gpu, self._order = engine.membership.gpu, engine.order
        self.peers, self._exchange = peers_of(engine, requests.engine), traced(self._messages.exchange)

    def collective(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = None) -> Any:
        engine = self._engine
        try:
            found, has_gradient = self._crossing(flattened(x, out), stream), gradients.are_needed(x)
        except Exception:  # the call will say what is wrong with its arguments, on every rank
            found, has_gradient = None, False
        if not found and not has_gradient:
            return engine.call(name, x, out, op, root, stream, counts)
        with contextlib.ExitStack() as ordered:
            try:
                own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
                stream = ordered.enter_context(found.around(stream)) if found else stream
            except Exception as error:
                engine.catch_up()
                engine.refuse(error)
            result = engine.call(name, own_x, own_out, op, root, stream, counts)
        return self._recorded(name, op, x, out, result) if has_gradient else result

    def start(self, name: Any, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> Request:
        x, out = _copied(x), _copied(out)
        with contextlib.ExitStack() as ordered:
            try:
                found = None if name == "barrier" else self._crossing(flattened(x, out), stream)
                has_gradient = gradients.are_needed(x)
                own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
                own_stream = ordered.enter_context(found.around(stream)) if found else stream
            except Exception as error:
                return self._requests.refuse(name, self._engine, error)
            request = self._requests.start(name, self._engine, own_x, own_out, op, root, counts, own_stream)
        request._crossing, request._stream = found, stream
        request._record = functools.partial(self._recorded, name, op, x, out) if has_gradient else None
        return request

    def plan(self, make: Callable[[Any, Any], Plan], name: Any, x: Any, out: Any, op: Any) -> Plan:
        """`make` takes the x and the out of the plan itself."""
        x, out = _copied(x), _copied(out)
        try:
            has_gradient = gradients.are_needed(x)
            own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
        except Exception as error:
            self._engine.refuse(error)
        plan = self.ordered(make(own_x, own_out), flattened(x, out))
        if has_gradient:
            run = plan._run
            plan._run = lambda stream: self._recorded(name, op, x, out, run(stream), gradients.are_needed(x))
        return plan

    def ordered(self, plan: Plan, arrays: Sequence[Any]) -> Plan:
        """Have each call of a plan ordered with all the streams of its arrays."""
        plan._run = functools.partial(self.on_stream, plan._run, crossing.distinct(self._gpu, arrays))
        return plan

    def on_stream(self, call: Callable[[Any], Any], arrays: Sequence[Any], stream: Any) -> Any:
        """Make a call on some arrays, which takes only its `stream`."""
        if not (found := self._crossing(arrays, stream)):
            return call(stream)
        with found.around(stream) as own_stream:
            return call(own_stream)

    def exchange(self, name: str, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any) -> None:
        arrays = [entry[0] for entry in (*sends, *receives) if isinstance(entry, tuple | list) and entry]
        self.on_stream(functools.partial(self._exchange, name, self.peers, sends, receives), arrays, stream)

    def sendrecv(self, x: Any, out: Any, dest: Any, source: Any, tag: Any, stream: Any) -> Any:
        has_gradient = gradients.are_needed(x)
        own_x, own_out = gradients.detached(x, out) if has_gradient else (x, out)
        if out is None:
            call = functools.partial(self._messages.sendrecv, self.peers, (own_x, dest, tag), source)
            own_out = self.on_stream(call, [own_x], stream)
        else:
            self.exchange("sendrecv", ((own_x, dest, tag),), ((own_out, source, tag),), stream)
        return self._recorded("sendrecv", None, x, out, own_out) if has_gradient else own_out

    def message(self, name: str, entry: Entry, stream: Any) -> Request:
        """Start an isend or an irecv."""
        if not (found := self._crossing(entry[:1], stream)):
            return self._requests.message(name, self.peers, entry, stream)
        with found.around(stream) as own_stream:
            request = self._requests.message(name, self.peers, entry, own_stream)
        request._crossing, request._stream = found, stream
        return request

    def _crossing(self, arrays: Sequence[Any], stream: Any) -> Crossing | None:
        return crossing.find(self._gpu, arrays, stream, self._order.current)

    def _recorded(self, name: str, op: Any, x: Any, out: Any, result: Any, is_needed: bool = True) -> Any:
        """Return a call's result, or the program's own out in its place, with autograd's record."""
        if result is None:
            return None
        if out is not None:
            result = list(out) if isinstance(out, tuple) else out
        if is_needed:
            folds = name in COLLECTIVES and COLLECTIVES[name].pattern.folds
            rule = Rule(name, op_name(op) if folds else None, self._engine.membership.world.size, self._backward)
            gradients.record(rule, x, result)
        return result

    def _backward(self, name: str, x: Any, op: Any) -> Any:
        return self.collective(name, x, None, op, None, None)


def _copied(arrays: Any) -> Any:
    """The program may change its list as soon as the call has returned."""
    return list(arrays) if isinstance(arrays, list) else arrays
