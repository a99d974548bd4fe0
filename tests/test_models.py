"""The flag protocols, checked by spin over all interleavings on weakly ordered memory."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).with_name("models")
pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc"),
]

BATONS = "EXECUTORS=1 CALLS=2 ROUNDS=3"
RESCUE = "EXECUTORS=1 CALLS=1 ROUNDS=3 FAILURE"
SOUND = [
    *((model, f"RANKS={ranks}") for model in ("control", "packets", "claims") for ranks in (2, 3)),
    *(("barrier", f"RANKS={ranks} FAILURE VICTIM=1") for ranks in (2, 3)),
    ("batons", "RANKS=2 EXECUTORS=2 CALLS=2 ROUNDS=3"),
    ("batons", f"RANKS=3 {BATONS}"),
    ("batons", "RANKS=3 EXECUTORS=2 CALLS=2 ROUNDS=1"),
    ("batons", f"RANKS=2 {RESCUE} VICTIM=0"),
    ("batons", f"RANKS=2 {RESCUE} VICTIM=1"),
    ("batons", "RANKS=3 EXECUTORS=1 CALLS=1 ROUNDS=1 FAILURE VICTIM=1"),
]
WRONG, STUCK = "assertion violated", "invalid end state"
BROKEN = [
    ("control", "NO_RELEASE", WRONG),
    ("control", "NO_ACQUIRE", WRONG),
    ("control", "ONE_SLOT", f"{WRONG}|{STUCK}"),
    ("batons", f"{BATONS} NO_GIVE_FENCE", WRONG),
    ("batons", f"{BATONS} NO_RETURN_FENCE", WRONG),
    ("batons", f"{BATONS} ONE_SLOT", f"{WRONG}|{STUCK}"),
    ("batons", f"{RESCUE} VICTIM=1 NO_ABORT_FENCE", WRONG),
    ("batons", f"{RESCUE} VICTIM=1 NO_GUARD", WRONG),
    ("batons", f"{RESCUE} VICTIM=1 ONE_RELEASE", STUCK),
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
]


def search(folder, model, settings, optimise):
    """Return the verifier's output."""
    commands = (
        ["spin", *(f"-D{setting}" for setting in settings.split()), "-a", MODELS / f"{model}.pml"],
        ["gcc", "-w", f"-O{optimise}", "-DSAFETY", "-DNOFAIR", "-DCOLLAPSE", "-DMEMLIM=3000", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-m100000", "-w22"],
    )
    for command in commands:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("model", "settings"), SOUND)
def test_no_interleaving_is_wrong_or_stuck(tmp_path, model, settings):
    output = search(tmp_path, model, settings, optimise=int("RANKS=3" in settings and model != "claims"))
    assert "errors: 0" in output, output
    assert not re.search("not completed|depth too small|out of memory|MEMLIM", output), output


@pytest.mark.parametrize(("model", "settings", "fault"), BROKEN)
def test_each_safeguard_is_needed(tmp_path, model, settings, fault):
    output = search(tmp_path, model, f"RANKS=2 {settings}", optimise=0)
    assert re.search(f"pan:1: ({fault})(?!.*array index)", output), output
