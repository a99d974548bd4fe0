"""Put this process on the simulated node if SIMNODE is set. Nothing is loaded until CUDA is imported."""

import atexit
import os
import sys
from importlib.machinery import PathFinder

_SIMNODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_FOLDERS = {"tests": os.path.dirname(os.path.dirname(_SIMNODE)), "cupy": os.path.join(_SIMNODE, "standin")}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in _FOLDERS:
            return PathFinder.find_spec(name, [_FOLDERS[name]])
        if name == "mpi4py.MPI" and '"mpi_context": true' in os.environ["SIMNODE"]:
            from cupy.cuda import Device

            Device(0).use()
        if name not in ("cuda.bindings.driver", "cuda.bindings.nvrtc"):
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            from tests.simnode import bindings

            bindings.replace(module)

        spec.loader.exec_module = execute_and_replace
        return spec


def _fail_after_violations():
    state = sys.modules.get("tests.simnode.state")
    if state and state.violations:
        sys.stdout.flush()
        os._exit(70)


if os.environ.get("SIMNODE"):
    sys.meta_path.insert(0, _Finder)
    atexit.register(_fail_after_violations)
