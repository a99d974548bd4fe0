"""The manual's programs and the docstrings' examples run, its links lead somewhere, and it lists the interface."""

import doctest
import functools
import importlib.util
import inspect
import os
import re

import numpy
import pytest

import mpigpushare as mgs
from tests.simnode import Node
from tests.support import jobs

PAGES = [*sorted(jobs.ROOT.glob("*.md")), *sorted((jobs.ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    if "import mpigpushare" in code
}
REFERENCE = (jobs.ROOT / "docs/reference.md").read_text()


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_of_the_manual(name, gpu_node, tmp_path):
    if "import jax" in PROGRAMS[name] and not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    script = tmp_path / "program.py"
    script.write_text(PROGRAMS[name] + "\nprint('finished')\n")
    node = gpu_node if "cupy" in PROGRAMS[name] else None
    assert jobs.run(script, ranks=4, node=node).check().stdout.count("finished") == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: (\w+)", (jobs.ROOT / "docs/api.rst").read_text(), re.M)
    assert sorted(listed) == sorted([*mgs.__all__, "Comm"])


def public_objects():
    """Return the package's classes and functions, and the methods and properties of those classes, by name."""
    found = {name: getattr(mgs, name) for name in mgs.__all__}
    for name, owner in list(found.items()):
        for member, value in vars(owner).items():
            is_public = not member.startswith("_") or member in ("__call__", "__getitem__")
            if is_public and (inspect.isroutine(value) or isinstance(value, property | functools.cached_property)):
                found[f"{name}.{member}"] = getattr(owner, member)
    return found


def test_every_public_name_has_a_docstring():
    assert [name for name, each in public_objects().items() if not each.__doc__] == []


class AnyOutput(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return True


@jobs.in_job(ranks=2, node=Node())
def test_the_examples_of_the_docstrings():
    """They show rank 0's output. The other rank only has to raise nothing."""
    with mgs.Group() as group:
        group.device.use()
        runner = doctest.DocTestRunner(AnyOutput() if group.rank else None, verbose=False)
        given = {"mgs": mgs, "numpy": numpy, "group": group, "rank": group.rank}
        given["name"] = f"example-{group.allreduce(os.getpid(), op='max')}"
        for name, each in {**public_objects(), "Comm": mgs.Comm}.items():
            example = doctest.DocTestParser().get_doctest(each.__doc__, given, name, None, 0)
            assert not runner.run(example).failed, name
    assert runner.tries > 50


def test_the_reference_has_every_setting():
    source = "".join(path.read_text() for path in (jobs.ROOT / "mpigpushare").rglob("*.py"))
    assert set(re.findall(r"MPIGPUSHARE_[A-Z_]+", source)) == set(
        re.findall(r"^\| `(MPIGPUSHARE_\w+)", REFERENCE, re.M)
    )


COLLECTIVES = "allreduce reduce reduce_scatter scan allgather allgatherv gather scatter bcast alltoall alltoallv"


@jobs.in_job(node=Node())
def test_objects_have_their_public_members_and_no_others():
    with mgs.Group() as group:
        array = group.empty(4, "f4")
        members = {
            group: f"{COLLECTIVES} rank size node device topology split trim close barrier fence notify wait plan "
            "exscan gatherv scatterv "
            "gpu connect empty share export event send recv sendrecv exchange isend irecv start plan_exchange",
            group.device: "uuid pci_bus_id name ordinal use",
            group.topology: "",
            array: "shape dtype nbytes ptr owner",
            group.share(array): "ranks owner is_mapped pointers close",
            group.export(array): "open release",
            group.event(): "record wait query synchronize",
            group.plan("allreduce", array): "capturable close",
            (request := group.start("barrier")): "wait test source",
        }
        request.wait()
        for each, names in members.items():
            assert {name for name in dir(each) if not name.startswith("_")} == set(names.split())
