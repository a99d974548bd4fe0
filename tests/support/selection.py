"""Which tests suit a world, and which of them a quick run takes. docs/testing.md gives the rules.

A *test* is a function, and a *case* is one choice of its parameters.
"""

import collections
import fnmatch
import random

from . import worlds

#: How many cases of each test a quick run takes, where not all. The first pattern that matches counts.
SAMPLES = {
    # Exhaustive or long.
    "mpi/test_fault_injection.py::test_each_driver_call": 0,
    "mpi/test_fault_injection.py::*": 1,
    "mpi/test_huge.py::*": 0,
    "mpi/test_leaks.py::test_a_thousand_groups*": 0,
    "slurm/test_gpu_requests.py::*": 0,
    "test_clusters.py::test_a_host_of_gpu_arrays_*": 0,
    "test_deadlocks.py::test_a_stuck_stream_*": 0,
    "test_examples_mpi4py.py::*": 0,
    "test_install.py::test_the_demo_runs_*": 0,
    "test_install.py::test_sharing_runs_*": 0,
    "test_kernels_compile.py::test_eight_processes_*": 0,
    "test_kernels_on_cpu.py::test_a_planted_fault_*": 4,
    "test_limits.py::test_32_ranks": 0,
    "test_limits.py::test_importers": 0,
    "test_limits.py::test_live_handles": 0,
    "test_limits.py::test_open_groups": 0,
    "test_logging.py::test_a_job_is_silent_*": 0,
    "test_models.py::*": 1,
    "test_simnode.py::*": 0,
    "test_soak.py::test_every_result_*": 0,
    "test_torch_backend.py::test_a_rank_that_closes_*": 0,
    "test_torch_backend.py::test_across_nodes": 0,
    "test_torch_backend.py::test_the_backend_starts_under_*": 0,
    "test_torch_backend.py::test_the_survivors_*": 1,
    "test_contexts.py::*": 1,
    "test_torch_training.py::test_the_benchmark_runs": 0,
    "test_torch_training.py::test_the_example": 0,
    # Each test starts a job, and a few show that the file's subject works.
    "slurm/test_sbatch.py::test_a_script_starts_*": 1,
    "slurm/test_sbatch.py::test_mps_is_one_daemon_*": 1,
    "slurm/test_sbatch.py::*": 0,
    "test_bench.py::test_every_variant_*": 1,
    "test_bench.py::test_report": 1,
    "test_bench.py::*": 0,
    "test_bench_steps.py::test_steps_on_a_gpu": 1,
    "test_bench_steps.py::*": 0,
    "test_demo.py::test_on_a_gpu": 1,
    "test_demo.py::test_without_a_gpu": 1,
    "test_demo.py::*": 0,
    "test_doctor.py::test_under_mps": 1,
    "test_doctor.py::test_denied_gpus_*": 1,
    "test_doctor.py::*": 0,
    "test_doctor_full.py::test_a_hang_*": 0,
    "test_exit.py::test_an_uncaught_*": 1,
    "test_exit.py::test_a_failure_that_*": 1,
    "test_exit.py::test_views_outlive_*": 1,
    "test_exit.py::*": 0,
    # Each case starts a job, and differs little from the others.
    "slurm/*": 1,
    "test_any_order.py::*": 1,
    "test_bootstrap.py::test_a_late_rank_*": 1,
    "test_bootstrap.py::test_a_rank_that_never_*": 1,
    "test_caught.py::*": 1,
    "test_clusters.py::*": 1,
    "test_docs.py::test_a_program_of_the_manual": 2,
    "test_examples.py::*": 1,
    "test_failures.py::test_after_work_is_queued": 2,
    "test_failures.py::*across_nodes*": 0,
    "test_failures.py::*": 1,
    "test_growth.py::*": 1,
    "test_kernels_compile.py::*": 1,
    "test_launch_scripts.py::*": 1,
    "test_launcher.py::test_groups_of_parts_*": 1,
    "test_links.py::test_the_busiest_link_*": 0,
    "test_links.py::*": 1,
    "test_memory_returns.py::*": 1,
    "test_message_failures.py::test_a_peer_goes_*": 0,
    "test_message_failures.py::*": 1,
    "test_placements.py::test_a_handle_*": 0,
    "test_placements.py::*": 1,
    "test_random_programs.py::*": 1,
    "test_routes.py::*": 1,
    "test_run.py::*": 1,
    "test_without_mpi.py::*": 1,
    "test_run_nccl.py::test_a_program_trains_on_the_cpu": 1,
    "test_time_slicing.py::*": 1,
    "test_torch_graphs.py::*": 1,
}
#: The tests of tests/mpi that depend little on placement, so that no world repeats a case of another.
ONCE = (
    "mpi/test_arguments.py::*",
    "mpi/test_comm_*",
    "mpi/test_conformance*",
    "mpi/test_dtypes.py::*",
    "mpi/test_earlier_calls.py::*",
    "mpi/test_everyday.py::test_bad_*",
    "mpi/test_gradients.py::*",
    "mpi/test_two_libraries.py::*",
    "mpi/test_failed_groups.py::*",
    "mpi/test_fault_injection.py::*",
    "mpi/test_handles.py::*",
    "mpi/test_leaks.py::*",
    "mpi/test_lists.py::*",
    "mpi/test_message_errors.py::*",
    "mpi/test_message_leaks.py::*",
    "mpi/test_new_lengths.py::*",
    "mpi/test_registrations.py::*",
    "mpi/test_sharing_arrays.py::*",
    "mpi/test_zero_copy.py::*",
)
_KITS = ("kit", "host_kit", "gpu_kit")


def keep(config, items, wanted):
    """Deselect all but the wanted items."""
    wanted = set(wanted)
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


def suits(item, world):
    """Say whether a world has what a case's markers, fixtures and kits need."""
    fixtures = set(item.fixturenames)
    met = {
        "gpu": world.placement,
        "no_gpu": not world.placement,
        "simulated": world.simulated,
        "real": world.real,
        "several_nodes": world.nodes > 1,
        "one_node": world.nodes == 1,
    }
    if ("sim" in fixtures and not world.simulated) or (fixtures & {"gpu", "gpu_kit"} and not world.placement):
        return False
    for marker in item.iter_markers():
        if marker.name == "size" and not _size_suits(world.size, *marker.args, **marker.kwargs):
            return False
        if marker.name == "worlds" and world not in [worlds.BY_NAME[name] for name in marker.args]:
            return False
        if marker.name == "kits" and not set(_kits(item)) <= set(marker.args):
            return False
        if not met.get(marker.name, True):
            return False
    return all(kit in world.host_kits() + world.gpu_kits() for kit in _kits(item))


def sample(items):
    """Return the cases that a quick run takes outside the worlds."""
    return [case for name, cases in _grouped(items, _name).items() for case in _drawn(name, cases)]


def share_of(world, items):
    """Return the cases that a quick run deals to a world, of those that suit it.

    Every world works out the same deal, from the names of the tests alone.
    """
    share = []
    groups = _grouped(items, lambda item: (_name(item), _kits(item), _players(item, world.real)))
    for (name, _, names), cases in groups.items():
        if world.name not in names:
            continue
        cases, players = _drawn(name, cases), _shuffled(name, names)
        seats = [each for each in players if worlds.BY_NAME[each].size > 1] or players  # one rank shows too little
        dealt = cases[seats.index(world.name) :: len(seats)] if world.name in seats else []
        if cases and not dealt and not any(fnmatch.fnmatchcase(name, pattern) for pattern in ONCE):
            dealt = [cases[players.index(world.name) % len(cases)]]
        share += dealt
    return share


def _players(item, real):
    """Return the names of the worlds among which a case is dealt. Host arrays need no world with a GPU."""
    players = [world for world in worlds.table(real, quick=True) if suits(item, world)]
    if _kits(item):
        hosts = [world for world in worlds.table(False, quick=True) if not world.placement and suits(item, world)]
        players = hosts or players
    return tuple(world.name for world in players)


def _drawn(name, cases):
    count = next((count for pattern, count in SAMPLES.items() if fnmatch.fnmatchcase(name, pattern)), None)
    return _shuffled(name, cases)[:count]


def _shuffled(seed, values):
    return random.Random(seed).sample(values, len(values))


def _grouped(items, key):
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _name(item):
    return item.nodeid.removeprefix("tests/").partition("[")[0]


def _kits(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return tuple(parameters[name] for name in _KITS if name in parameters)


def _size_suits(size, min=1, max=None):
    return min <= size <= (max or size)
