"""Autograd's record of a call on PyTorch tensors that require grad.

A gradient is that of the sum of all ranks' losses, so the backward pass makes a collective too. A call that has no
such counterpart raises in the backward pass, and only if that reaches it.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.frameworks import HISTORY, LIBRARIES, flattened
from ..errors import Error

#: Makes a collective, given its name, x and op.
MakeCollective = Callable[[str, Any, Any], Any]


class Rule(NamedTuple):
    """A call, and the Group on which its gradient is taken."""

    name: str
    op: str | None
    size: int
    collective: MakeCollective
    adjoints: Mapping[str, str]  # by name, the collective that carries a gradient back

    def backward(self, gradients: list[Any], is_list: bool) -> list[Any]:
        if self.name not in self.adjoints or self.op not in (None, "sum", "avg"):
            call = self.name + (f" with op={self.op!r}" if self.name in self.adjoints else "")
            raise Error(
                f"the backward pass has reached the result of {call}, which has no gradient. Pass x.detach() to it, "
                f"or use one of {', '.join(self.adjoints)}, with a sum or an average"
            )
        adjoint = self.adjoints[self.name]
        op = "sum" if "reduce" in adjoint else None
        found = self.collective(adjoint, gradients, op) if is_list else [self.collective(adjoint, gradients[0], op)]
        return [each / self.size if self.op == "avg" else each for each in found]


def are_needed(x: Any) -> bool:
    """Say whether autograd has to record a call on an array, or on a list of them."""
    return LIBRARIES[type(x)].needs_gradient(x)


def can_be_needed(x: Any) -> bool:
    """Say whether they may be at some time."""
    return any(hasattr(each, "requires_grad") for each in flattened(x))


def detached(x: Any, out: Any) -> tuple[Any, Any]:
    """Return the arrays for the call itself. Raise if its history cannot be given to `out`."""
    for each, target in _pairs(x, out):
        if _takes_history(each, target) and target._base is not None:
            raise ValueError(
                "x requires grad, which a call cannot pass on to an out that is a view of another tensor. Leave out "
                "`out`, or pass x.detach()"
            )
    if not isinstance(x, list | tuple):
        own = x.detach()
        return own, own if out is x and hasattr(x.grad_fn, HISTORY) else out
    pairs = [detached(each, target) if are_needed(each) else (each, target) for each, target in _pairs(x, out)]
    is_alike = isinstance(out, list | tuple) and len(out) == len(x)
    return [each for each, _ in pairs], [target for _, target in pairs] if is_alike else out


def record(rule: Rule, x: Any, result: Any) -> None:
    """Make a call's result depend on its x."""
    if pairs := [(each, target) for each, target in _pairs(x, result) if _takes_history(each, target)]:
        sources = [each for each, target in pairs if each is not target]
        for each, target in pairs:
            if each is not target:
                target.detach_()  # a plan's still has the history of its last call
        is_in_place = [each is target for each, target in pairs]
        torch = sys.modules["torch"]
        with torch.inference_mode(False), torch.enable_grad():  # as it was when the call was started
            _function().apply(rule, isinstance(x, list | tuple), is_in_place, *(each for _, each in pairs), *sources)


def _pairs(x: Any, out: Any) -> list[tuple[Any, Any]]:
    if not isinstance(x, list | tuple):
        return [(x, out)]
    is_alike = isinstance(out, list | tuple) and len(out) == len(x)
    return list(zip(x, out if is_alike else [None] * len(x), strict=True))


def _takes_history(x: Any, out: Any) -> bool:
    """An out that is another name for x's memory or a part of it, such as `x.data`, asks to bypass autograd."""
    if not getattr(x, "requires_grad", False) or not isinstance(out, sys.modules["torch"].Tensor):
        return False
    return out is x or not _lies_in(out, x)


def _lies_in(out: Any, x: Any) -> bool:
    """In an in-place form all ranks get one answer, although the two begin at one address only on rank 0."""
    if not x.numel() or out.numel() > x.numel() or out.dim() > x.dim():
        return False
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return bool(0 <= out.data_ptr() - x.data_ptr() <= last * x.element_size())


@functools.cache
def _function() -> Any:
    base: Any = sys.modules["torch"].autograd.Function

    class GroupCall(base):  # type: ignore[misc]
        """It takes the results, which are written already, and then each x that is not its own result."""

        @staticmethod
        def forward(context: Any, rule: Rule, is_list: bool, is_in_place: Sequence[bool], *tensors: Any) -> Any:
            results = tensors[: len(is_in_place)]
            setattr(context, HISTORY, (rule, is_list, is_in_place, [each.device for each in tensors[len(results) :]]))
            context.mark_dirty(*results)
            return results

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            rule, is_list, is_in_place, devices = getattr(context, HISTORY)
            found = list(zip(rule.backward(list(gradients), is_list), is_in_place, strict=True))
            of_results = [each if is_own else None for each, is_own in found]
            of_sources = [each for each, is_own in found if not is_own]
            moved = [each.to(device) for each, device in zip(of_sources, devices, strict=True)]
            return None, None, None, *of_results, *moved

    return GroupCall
