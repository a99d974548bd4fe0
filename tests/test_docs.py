"""The manual's programs run, its links lead somewhere, and it lists the interface and the settings."""

import importlib.util
import re

import pytest

import mpigpushare as mgs
from tests.simnode import Node
from tests.support import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    if "import mpigpushare" in code
}
REFERENCE = (jobs.ROOT / "docs/reference.md").read_text()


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


def test_the_reference_has_every_public_name():
    names = [*mgs.__all__, "Comm", *(name for name in vars(mgs.Group) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", REFERENCE)] == []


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
