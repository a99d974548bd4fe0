"""Fail unless pytest's JUnit report shows that nothing was skipped, and that MPI and Slurm tests ran.

python -m scripts.check_report REPORT [--quick]
"""

import re
import sys
from xml.etree import ElementTree

from tests.support.worlds import table


def problems(report, quick=False):
    cases = list(report.iter("testcase"))
    for case in cases:
        for skip in case.iter("skipped"):
            yield f"{case.get('classname')}::{case.get('name')} was skipped: {skip.get('message')}"
    # Each world is one test here, which records the last line of the pytest that ran inside it.
    lines = [entry.get("value") for entry in report.iter("property") if entry.get("name") == "world"]
    summaries = dict(line.split(": ", 1) for line in lines)
    for world in table(gpu=False, quick=quick):
        summary = summaries.get(world.name, "")
        if not re.search(r"\b[1-9]\d* passed", summary):
            yield f"no MPI test ran in the world {world.name}"
        elif re.search(r"skipped|xfailed", summary):
            yield f"tests were skipped in the world {world.name}: {summary}"
    if not any(case.get("classname").startswith("tests.slurm.") for case in cases):
        yield "no Slurm test ran"


if __name__ == "__main__":
    sys.exit("\n".join(problems(ElementTree.parse(sys.argv[1]), quick="--quick" in sys.argv[2:])) or None)
