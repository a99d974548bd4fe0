"""A call on tensors that require grad passes the gradient on, or raises in the backward pass. It never drops it."""

import numpy as np
import pytest

import mpigpushare as mgs

from .test_arguments import assert_refused

pytestmark = [pytest.mark.kits("torch", "torch_cpu"), pytest.mark.once]


def leaf(kit, *shape):
    return kit.put(np.ones(shape, "f4")).requires_grad_()


def planned(group, x, **keywords):
    with group.plan("allreduce", x, **keywords) as plan:
        plan()
        return plan()


WAYS = {
    "blocking": lambda group, x, op: group.allreduce(x, op=op),
    "started": lambda group, x, op: group.start("allreduce", x, op=op).wait(),
    "planned": lambda group, x, op: planned(group, x, op=op),
    "with out": lambda group, x, op: (group.allreduce(x, out=(out := x.detach().clone()), op=op), out)[1],
    "in a list": lambda group, x, op: group.allreduce([x.detach().int().float(), x], op=op)[1],
}


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("way", WAYS)
def test_allreduce(group, kit, way, op):
    """Rank r's loss weighs the result by r + 1."""
    x = leaf(kit, 4)
    result = WAYS[way](group, 2 * x, op)
    ((group.rank + 1) * result.sum() + x.sum()).backward()
    terms = group.size if op == "avg" else 1
    assert result.tolist() == [2 * group.size / terms] * 4
    assert x.grad.tolist() == pytest.approx([1 + 2 * sum(range(group.size + 1)) / terms] * 4)


def test_the_other_linear_collectives(group, kit):
    rank, size = group.rank, group.size
    weights, total = kit.put(np.arange(size, dtype="f4") + 10 * rank), 10 * sum(range(size)) + size * rank
    (group.allgather(x := leaf(kit)) @ weights).backward()
    assert x.grad.item() == total
    (group.reduce_scatter(x := leaf(kit, size)) * rank).backward()
    assert x.grad.tolist() == list(range(size))
    (group.alltoall(x := leaf(kit, size)) @ weights).backward()
    assert x.grad.tolist() == [rank + 10 * other for other in range(size)]


def test_second_derivatives(group, kit):
    x = leaf(kit)
    (slope,) = kit.xp.autograd.grad(group.allreduce(x) ** 2, x, create_graph=True)
    slope.backward()
    assert (slope.item(), x.grad.item()) == (2 * group.size**2, 2 * group.size**2)


@pytest.mark.parametrize(
    "call",
    [
        lambda group, x: group.allreduce(x, op="max"),
        lambda group, x: group.scan(x),
        lambda group, x: group.bcast(x),
        lambda group, x: group.allgatherv(x),
        lambda group, x: group.sendrecv(x, group.rank, source=group.rank),
    ],
    ids=["max", "scan", "bcast", "allgatherv", "sendrecv"],
)
def test_others_raise_only_if_the_backward_pass_reaches_them(group, kit, call):
    x = leaf(kit, 2)
    result = call(group, x)
    x.sum().backward()
    with pytest.raises(mgs.Error, match="has no gradient"):
        (result.sum() + x.sum()).backward()


@pytest.mark.parametrize("spare", [0, 2])
def test_a_ragged_result_keeps_its_counts_and_its_rows(group, kit, spare):
    xs, outs = [leaf(kit, 2), leaf(kit, 2)], [kit.put(np.zeros(2 * group.size + spare, "f4")) for _ in range(2)]
    (first, _), counts = group.allgatherv(xs, out=outs, return_counts=True)
    assert (first.tolist(), counts) == ([1, 1] * group.size, [2] * group.size)
    with pytest.raises(mgs.Error, match="has no gradient"):
        first.sum().backward()


def test_a_result_can_be_an_out_again(group, kit):
    x, out = leaf(kit, 2), kit.put(np.zeros(2, "f4"))
    for _ in range(2):
        group.allreduce(x, out=out)
    group.allreduce(out, out=out).sum().backward()
    assert x.grad.tolist() == [group.size**2] * 2
    for _ in range(2):
        assert not group.allreduce(x.detach(), out=out).requires_grad
        group.allreduce(x, out=out)
    assert not group.recv(out, (group.send(x, group.rank), group.rank)[1]).requires_grad


def test_each_call_of_a_plan_decides_whether_it_has_a_gradient(group, kit):
    import torch

    x = leaf(kit, 4)
    with torch.no_grad():
        plan = group.plan("allreduce", x)
        assert not plan().requires_grad
    with plan:
        plan().sum().backward()
    assert x.grad.tolist() == [group.size] * 4


@pytest.mark.size(2)
def test_an_out_keeps_its_history_if_the_call_is_refused(group, kit):
    x = leaf(kit, 4)
    out = group.allreduce(x)
    with pytest.raises(mgs.MismatchError):
        group.allreduce(x.detach(), out=out, op="max" if group.rank else "min")
    out.sum().backward()
    assert x.grad.tolist() == [group.size] * 4


def test_where_autograd_is_bypassed_nothing_is_recorded(group, kit):
    x = leaf(kit, 2)
    assert not group.bcast(x, out=x.data).requires_grad
    with kit.xp.no_grad():
        assert not group.allreduce(x).requires_grad


def test_an_out_that_cannot_take_the_history_is_refused(group, kit):
    x, flat = leaf(kit, 4), kit.put(np.zeros(8, "f4"))
    assert_refused(group, lambda: group.allreduce(x, out=flat[:4]), ValueError, "view of another tensor")
    assert_refused(group, lambda: group.allreduce(x, out=x), ValueError, "out cannot be written")


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_the_mode_of_the_start_counts_and_not_that_of_the_wait(group, kit, mode):
    request = group.start("allreduce", x := leaf(kit, 2), out=kit.put(np.zeros(2, "f4")))
    with getattr(kit.xp, mode)():
        result = request.wait()
    (result.sum() + x.sum()).backward()
    assert x.grad.tolist() == [1 + group.size] * 2


def test_the_in_place_forms_are_alike_on_every_rank(group, kit):
    """Only on rank 0 do x and out begin at one address."""
    rank, size = group.rank, group.size
    whole = kit.put(np.ones((size, 2), "f4"))
    shard = whole[rank].detach().requires_grad_()
    assert group.allgather(group.allgather(shard, out=whole).new_tensor(whole.requires_grad)).all()
    whole.sum().backward()
    assert shard.grad.tolist() == [size] * 2
    x = leaf(kit, size, 2)
    own = group.reduce_scatter(x, out=x.data[rank])
    assert own.tolist() == [size] * 2 and not own.requires_grad
