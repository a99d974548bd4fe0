"""Imports go only down the floors, and importing the package starts nothing."""

import ast
import collections
import re
import subprocess
import sys

from tests.support import jobs

PACKAGE = jobs.ROOT / "mpigpushare"
FLOORS = [
    *("__main__", "cli", "__init__", "torch", "compat", "seam", "group", "lifecycle", "front"),
    *("jax_calls", "messages"),
    *(
        "collectives",
        "calls",
        "transport",
        "kernels",
        "algorithms",
        "sharing",
        "node",
        "arrays",
        "cuda",
        "tracing",
        "settings",
        "errors",
        "columns",
    ),
]


def imports():
    """Give each import's file, and the parts of the name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        here = ("mpigpushare", *path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((here, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = (*(here[: -node.level] if node.level else ()), *filter(None, (node.module or "").split(".")))
                yield from ((here, (*base, alias.name)) for alias in node.names)


def test_imports_go_down():
    own = [(here, name) for here, name in imports() if name[0] == "mpigpushare" and name[1:2] and name[1] in FLOORS]
    assert len(own) > 100
    assert [(here, name) for here, name in own if FLOORS.index(name[1]) < FLOORS.index(here[1])] == []


def test_the_name_of_a_class_or_type_means_one_thing():
    meanings = collections.defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                meanings[node.name].add(path)
            elif isinstance(node, ast.Assign):
                meanings[ast.unparse(node.targets[0])].add(ast.unparse(node.value))
    types = {name: found for name, found in meanings.items() if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name)}
    assert len(types) > 100
    assert {name: found for name, found in types.items() if len(found) > 1} == {}


def test_only_one_floor_imports_cuda():
    assert {here[1] for here, name in imports() if name[0] == "cuda"} == {"cuda"}


def test_importing_initialises_neither_mpi_nor_cuda():
    code = "import sys; from mpigpushare import *; print(sorted({'mpi4py.MPI', 'cuda.bindings'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=jobs.ROOT, text=True).strip() == "[]"


def test_jax_is_not_imported_before_its_first_tracer():
    code = (
        "import sys, numpy, mpigpushare as mgs; mgs.Group(device=None).allreduce([numpy.ones(1)]); print(*sys.modules)"
    )
    assert {"jax", "mpigpushare.jax_calls.primitive"}.isdisjoint(jobs.run("-c", code).check().stdout.split())


def test_run_leaves_numpy_for_the_program_to_configure():
    command = [sys.executable, "-m", "mpigpushare", "run", "-c", "import sys; print('numpy' in sys.modules)"]
    assert subprocess.check_output(command, cwd=jobs.ROOT, text=True).strip() == "False"
