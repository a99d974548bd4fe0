"""Which tests suit a world, and which of them a quick run takes. docs/testing.md gives the rules.

A *test* is a function, and a *case* is one choice of its parameters.
"""

import collections
import random

from . import worlds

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
        if cases and not dealt and not cases[0].get_closest_marker("once"):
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
    marker = cases[0].get_closest_marker("quick")
    return _shuffled(name, cases)[: marker.args[0] if marker else None]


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
