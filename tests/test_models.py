"""The protocols between ranks, checked by spin over all interleavings, and the flags on weakly ordered memory."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

MODELS = Path(__file__).with_name("models")
pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc"),
    pytest.mark.quick(1),
]
REPLAYS = "EXECUTORS=1 CALLS=2 ROUNDS=3"
RESCUE = "EXECUTORS=1 CALLS=1 ROUNDS=3 FAILURE"
ARRIVALS = "BLOCKS=2 ROUNDS=3"
RELEASE = "BLOCKS=2 ROUNDS=2 FAILURE VICTIM=1"
STALE = "RANKS=3 BLOCKS=1 ROUNDS=2 FAILURE VICTIM=1"  # one rank is released, one is held up, and one never comes
NEAR, FAR = "LINKS=1 ROUNDS=3 FAR=0", "LINKS=1 ROUNDS=3 FAR=1"
EXECUTORS, SOLE, ONE_SHOT = "ALGORITHMS=1", "ALGORITHMS=2", "ALGORITHMS=4"
STARTED = "GROUPS=1 STARTER=1 OWN_QUEUES"
EARLY = "WAIT_AHEAD", "EARLY_POST", "EARLY_ANSWER"  # each lets a stream wait for work that is not yet queued
LONG = [  # worth an optimising compiler; the longest first
    ("last_to_arrive", "RANKS=3 BLOCKS=2 ROUNDS=2 GREEDY"),
    ("last_to_arrive", STALE),
    ("last_to_arrive", f"RANKS=2 {RELEASE} CLEAR"),
    ("last_to_arrive", "RANKS=3 BLOCKS=1 ROUNDS=3 CLEAR"),
    ("packets", "RANKS=3"),
    ("claims", "RANKS=3"),
    ("barrier", "RANKS=3 FAILURE VICTIM=1"),
    ("stream_flags", "RANKS=3 EXECUTORS=1 CALLS=1 ROUNDS=1 FAILURE VICTIM=1"),
    ("neighbours", "RANKS=3 LINKS=3 ROUNDS=2 FAR=0"),  # a ring on one GPU
    ("neighbours", "RANKS=3 LINKS=3 ROUNDS=2 FAR=6"),  # and with one rank on another
    ("collectives", f"RANKS=2 {STARTED} CALLS=3 {ONE_SHOT}"),
    ("collectives", f"RANKS=2 {STARTED} CALLS=2"),
]
SOUND = [
    *LONG,
    ("stream_flags", f"RANKS=3 {REPLAYS}"),
    ("stream_flags", "RANKS=3 EXECUTORS=2 CALLS=2 ROUNDS=1"),
    ("stream_flags", "RANKS=2 EXECUTORS=2 CALLS=2 ROUNDS=3"),
    ("stream_flags", f"RANKS=2 {RESCUE} VICTIM=0"),
    ("stream_flags", f"RANKS=2 {RESCUE} VICTIM=1"),
    ("last_to_arrive", "RANKS=2 BLOCKS=1 ROUNDS=3 FAILURE VICTIM=1 CLEAR"),
    ("last_to_arrive", f"RANKS=2 {ARRIVALS} CLEAR"),
    ("last_to_arrive", f"RANKS=2 {ARRIVALS} GREEDY"),
    ("last_to_arrive", f"RANKS=2 {ARRIVALS} WAIT_IN_KERNEL"),  # until a peer needs the whole GPU
    ("control", "RANKS=3"),
    ("ring", "RANKS=2"),
    *(("neighbours", f"RANKS=2 {link} {more}") for link in (NEAR, FAR) for more in ("BOTH_WAYS", "FAILURE VICTIM=1")),
    *((model, "RANKS=2") for model in ("control", "packets", "claims")),
    ("barrier", "RANKS=2 FAILURE VICTIM=1"),
    ("messages", "MESSAGES=2"),
    ("collectives", "RANKS=2 GROUPS=2 CALLS=2"),
    ("collectives", "RANKS=3 GROUPS=2 CALLS=1"),
    ("collectives", f"RANKS=2 GROUPS=2 CALLS=3 {ONE_SHOT}"),
    ("collectives", "RANKS=2 GROUPS=1 CALLS=4"),
    ("collectives", "RANKS=3 GROUPS=1 CALLS=2"),
    # These deadlock only in a shared queue.
    *(("collectives", f"RANKS=2 GROUPS=2 CALLS=1 {EXECUTORS} OWN_QUEUES {fault}") for fault in EARLY),
    *(("mappings", f"RANKS={ranks}") for ranks in (2, 3)),
]
WRONG, STUCK = "assertion violated", "invalid end state"
BROKEN = [
    ("control", "NO_RELEASE", WRONG),
    ("control", "NO_ACQUIRE", WRONG),
    ("control", "ONE_SLOT", f"{WRONG}|{STUCK}"),
    ("stream_flags", f"{REPLAYS} NO_READY_FENCE", WRONG),
    ("stream_flags", f"{REPLAYS} NO_DONE_FENCE", WRONG),
    ("stream_flags", f"{REPLAYS} ONE_SLOT", f"{WRONG}|{STUCK}"),
    ("stream_flags", f"{RESCUE} VICTIM=1 NO_ABORT_FENCE", WRONG),
    ("stream_flags", f"{RESCUE} VICTIM=1 NO_GUARD", WRONG),
    ("stream_flags", f"{RESCUE} VICTIM=1 ONE_RELEASE", STUCK),
    ("last_to_arrive", f"{ARRIVALS} GREEDY WAIT_IN_KERNEL", STUCK),
    ("last_to_arrive", f"{ARRIVALS} FIRST_EXECUTES", WRONG),
    ("last_to_arrive", f"{ARRIVALS} NO_PARITY", WRONG),
    ("last_to_arrive", f"{ARRIVALS} CLEAR NO_FLAG_CLEARED", WRONG),
    ("last_to_arrive", f"{ARRIVALS} CLEAR NO_CLEAR_FENCE", STUCK),
    ("last_to_arrive", f"{ARRIVALS} NO_ARRIVAL_ACQUIRE", WRONG),
    ("last_to_arrive", f"{ARRIVALS} NO_VERDICT_ACQUIRE", WRONG),
    ("last_to_arrive", f"{ARRIVALS} NO_BLOCK_COUNT", f"{WRONG}|{STUCK}"),
    ("last_to_arrive", f"{ARRIVALS} NO_BLOCK_RELEASE", f"{WRONG}|{STUCK}"),
    ("last_to_arrive", f"{ARRIVALS} NO_VERDICT_RESET", f"{WRONG}|{STUCK}"),
    ("last_to_arrive", "BLOCKS=1 ROUNDS=3 NO_DONE_FENCE", WRONG),
    ("last_to_arrive", f"{RELEASE} NO_GUARD", WRONG),
    ("last_to_arrive", f"{STALE} COUNT", WRONG),
    ("last_to_arrive", f"{RELEASE} NO_ABORT_FENCE", WRONG),
    ("last_to_arrive", f"{RELEASE} ONE_RELEASE", STUCK),
    ("barrier", "NO_RELEASE", WRONG),
    ("barrier", "NO_ACQUIRE", WRONG),
    ("barrier", "NO_LEAVE", WRONG),
    ("barrier", "UNSIGNED", f"{WRONG}|{STUCK}"),
    ("barrier", "EQUAL", STUCK),
    ("packets", "ONE_SLOT", STUCK),
    ("packets", "NO_STAMP", WRONG),
    ("packets", "NO_KERNEL_END", f"{WRONG}|{STUCK}"),
    ("claims", "NO_CLAIM_FENCE", WRONG),
    ("claims", "NO_REVOKE_FENCE", WRONG),
    ("claims", "NO_UNCLAIM_FENCE", WRONG),
    *(("ring", fault, WRONG) for fault in ("NO_RELEASE", "NO_ACQUIRE", "NO_TAIL_FENCE", "OVERFULL", "NO_WRAP_MASK")),
    ("ring", "SHORT_COUNTS", STUCK),
    ("neighbours", f"{NEAR} NO_FLAG_CLEARED", WRONG),
    ("neighbours", f"{NEAR} NO_CLEAR_FENCE", STUCK),
    ("neighbours", f"{NEAR} FIRST_COPIES", WRONG),
    ("neighbours", f"{NEAR} NO_ARRIVAL_ACQUIRE", WRONG),
    ("neighbours", f"{NEAR} NO_DONE_FENCE", WRONG),
    ("neighbours", f"{NEAR} NO_SENDER_WAIT", WRONG),
    ("neighbours", f"{NEAR} FAILURE VICTIM=1 NO_GUARD", WRONG),
    ("neighbours", f"{NEAR} FAILURE VICTIM=1 ONE_RELEASE", STUCK),
    ("neighbours", f"{FAR} NO_FLAG_CLEARED", WRONG),
    ("neighbours", f"{FAR} NO_DONE_CLEARED", STUCK),
    ("neighbours", f"{FAR} NO_READY_FENCE", STUCK),
    ("neighbours", f"{FAR} NO_READY_WAIT", WRONG),
    ("neighbours", f"{FAR} FAILURE VICTIM=1 NO_ABORT_FENCE", WRONG),
    ("messages", "MESSAGES=2 NO_DRAINING", WRONG),
    ("messages", "MESSAGES=2 NO_SENDER_MARK", WRONG),
    ("messages", "MESSAGES=2 NO_TAKEN_MARK", WRONG),
    ("messages", "MESSAGES=3 NO_OWN_MARK", WRONG),
    ("messages", "MESSAGES=2 NO_INPUT_WAIT", WRONG),
    ("messages", "MESSAGES=2 NO_COPY_WAIT", WRONG),
    ("messages", "MESSAGES=2 NO_CLEAR", STUCK),
    ("messages", "MESSAGES=2 NO_RESERVE", STUCK),
    ("messages", "MESSAGES=2 REFUSED_PIECE_KEPT", STUCK),
    ("messages", "MESSAGES=3 UNMATCHED_PIECES", STUCK),
    *(("collectives", f"GROUPS=2 CALLS=1 {EXECUTORS} {fault}", STUCK) for fault in EARLY),
    ("collectives", f"GROUPS=1 CALLS=1 {EXECUTORS} NO_MARK_WAIT", WRONG),
    ("collectives", f"GROUPS=1 CALLS=1 {ONE_SHOT} NO_MARK_WAIT", WRONG),
    ("collectives", f"GROUPS=1 CALLS=1 {EXECUTORS} NO_ANSWER_WAIT", WRONG),
    ("collectives", f"GROUPS=1 CALLS=1 {SOLE} NO_ANSWER_WAIT", WRONG),
    ("collectives", f"GROUPS=1 CALLS=2 {ONE_SHOT} ONE_SLOT", WRONG),
    ("collectives", "GROUPS=1 CALLS=2 ONE_RECORD", f"{WRONG}|{STUCK}"),
    ("collectives", "GROUPS=1 CALLS=3 ANSWER_KEPT", WRONG),
    ("collectives", f"{STARTED} CALLS=1 NO_INPUT_WAIT", WRONG),
    ("collectives", f"{STARTED} CALLS=1 NO_RESULT_WAIT", WRONG),
    ("collectives", f"{STARTED} CALLS=3 {ONE_SHOT} NO_ORDER", WRONG),
    *(("mappings", fault, WRONG) for fault in ("NAMED_LATE", "NOT_POSTPONED", "NO_CALL_CHECK", "MARK_FIRST")),
    ("mappings", "NO_WORK_WAIT", WRONG),
    ("mappings", "POSTPONED_LATE", STUCK),
]


def search(model, settings):
    """Return the verifier's output. tcc builds one in 20 ms, and gcc in half a second or more."""
    compiler = ["gcc", "-O1"] if (model, settings) in LONG else [shutil.which("tcc") or "gcc"]
    commands = (
        ["spin", *(f"-D{setting}" for setting in settings.split()), "-a", MODELS / f"{model}.pml"],
        [*compiler, "-w", "-DSAFETY", "-DNOFAIR", "-DMEMLIM=3000", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-m100000", "-w21"],
    )
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def started(request):
    """Start the searches of the selected tests on all cores, unless pytest-xdist already shares the tests out."""
    items = [] if hasattr(request.config, "workerinput") else request.session.items
    cases = [item.callspec.params for item in items if "started" in item.fixturenames and item.path == request.path]
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4))
    yield {key: pool.submit(search, *key) for key in ((case["model"], case["settings"]) for case in cases)}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def output(started, model, settings):
    return started[model, settings].result() if started else search(model, settings)


@pytest.mark.parametrize(("model", "settings"), SOUND)
def test_no_interleaving_is_wrong_or_stuck(output):
    assert "errors: 0" in output, output
    assert not re.search("not completed|depth too small|out of memory|MEMLIM", output), output


@pytest.mark.parametrize(
    ("model", "settings", "fault"),
    [(model, rest if "RANKS" in rest else f"RANKS=2 {rest}", fault) for model, rest, fault in BROKEN],
)
def test_each_safeguard_is_needed(output, fault):
    assert re.search(f"pan:1: ({fault})(?!.*array index)", output), output
