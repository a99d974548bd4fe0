"""CI's guard against a green run that tested too little."""

from xml.etree import ElementTree

import pytest

from scripts.check_report import problems
from tests.support.worlds import WITHOUT_GPU

FULL = "".join(
    f'<testcase classname="worlds"><property name="world" value="{world.name}: 7 passed"/></testcase>'
    for world in WITHOUT_GPU
)
FULL += '<testcase classname="tests.slurm.test_sbatch" name="test_x"></testcase>'


def check(cases, **scope):
    return list(problems(ElementTree.fromstring(f"<testsuite>{cases}</testsuite>"), **scope))


def test_a_full_run_passes():
    assert check(FULL) == []


def test_only_a_quick_run_may_leave_out_a_world():
    cases = FULL.replace("host-5: ", "another: ")
    assert check(cases, quick=True) == []
    assert check(cases) == ["no MPI test ran in the world host-5"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"test_x">', '"test_x"><skipped message="no root"/>', "test_x was skipped: no root"),
        ("7 passed", "7 passed, 1 skipped", "tests were skipped in the world"),
        ("7 passed", "7 deselected", "no MPI test ran"),
        ('name="world"', 'name="other"', "no MPI test ran"),
        ("tests.slurm.", "tests.", "no Slurm test ran"),
    ],
)
def test_a_gap_is_named(old, new, complaint):
    [problem] = check(FULL.replace(old, new, 1))
    assert complaint in problem
