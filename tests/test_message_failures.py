"""Messages in jobs of their own: a rank that dies or leaves with messages in flight, and routes that are broken."""

import time

import pytest

import mpigpushare as mgs
from tests.simnode import Node
from tests.support import jobs, kits, message_mishaps, messages
from tests.support.message_mishaps import VICTIM
from tests.support.messages import LARGE, SMALL, Halo, blank, check, payload
from tests.support.mishaps import Reports
from tests.test_failures import CAUSES

pytestmark = pytest.mark.quick(1)


def check_mishap(folder, mishap, node):
    result = jobs.call(message_mishaps.play, str(folder), mishap, ranks=3, node=node, abort=False)
    reports, (error, text) = Reports(folder).read(), CAUSES[mishap]
    assert result.returncode != 0 and len(reports) == 3, f"{reports}\n{result}"
    cause = reports.pop(VICTIM)
    for report in reports.values():
        assert report["kind"] == error and text.format(VICTIM) in report["message"], f"{reports}\n{result}"
        assert ("died" in report["message"]) == (mishap == "is killed")
        assert report["time"] - cause["time"] < (2 if node is jobs.REAL else 15)


def test_a_peer_is_killed_with_messages_in_flight(tmp_path, gpu_node):
    check_mishap(tmp_path, "is killed", gpu_node)


@pytest.mark.quick(0)
@pytest.mark.simulated
@pytest.mark.parametrize("mishap", ["is killed", "raises", "exits"])
def test_a_peer_goes_with_host_messages_in_flight(tmp_path, mishap):
    check_mishap(tmp_path, mishap, None)


def exit_without_closing(received):
    group = mgs.Group(timeout=60)
    if group.device:
        group.device.use()
    kit = kits.by_name("cupy" if group.device else "numpy")
    for length in (SMALL, LARGE):
        if group.rank == 0:
            group.send(kit.put(payload(0, length)), 1, tag=77)
        elif received:
            time.sleep(0.3)
            check(kit, group.recv(blank(kit, length), 0, tag=77), 0)


def test_messages_are_delivered_after_their_sender_has_reached_its_end(gpu_node):
    assert not jobs.call(exit_without_closing, True, ranks=2, node=gpu_node, abort=False).check().stderr


@pytest.mark.simulated
def test_a_message_that_nobody_received_is_reported_at_exit():
    result = jobs.call(exit_without_closing, False, ranks=2, abort=False)
    assert result.returncode != 0 and "tag 77" in result.stderr and "Traceback" not in result.stderr, str(result)


def use_a_broken_route(capturable):
    with mgs.Group(timeout=60) as group:
        group.device.use()
        kit = kits.by_name("cupy")
        messages.check_ring(group, kit, [SMALL, LARGE])
        halo = Halo(group, kit, 9)
        with group.plan_exchange(halo.sends, halo.receives) as plan:
            assert plan.capturable == capturable
            for number, step in enumerate((plan, kit.capture(plan) if capturable else plan)):
                halo.fill(number)
                step()
                halo.check(number)


FAULTS = {
    "another PID namespace": (Node(open_refused=True), 2),
    "no export": (Node(export_refused=True, mps=True), 2),
    "writes vanish one way": (Node(gpus=2, vanishing=[(1, 0)]), 2),
    "some pairs connect": (Node(gpus=3, unconnected=[(0, 2), (2, 0)]), 3),
    "no pinning": (Node(register_refused=True), 2),
}


@pytest.mark.simulated
@pytest.mark.parametrize("name", FAULTS)
def test_messages_and_plans_get_round_a_broken_route(name):
    node, ranks = FAULTS[name]
    jobs.call(use_a_broken_route, not node.register_refused, ranks=ranks, node=node).check()
