"""The rounds of collectives across nodes, played by NumPy for all ranks; and the work of planning them."""

import collections
import functools
import itertools
import random
import sys
import threading

import numpy as np
import pytest

from mpigpushare.algorithms import internode
from mpigpushare.algorithms.cluster import (
    ON_CPUS,
    ON_DEVICES,
    STAGING,
    THROUGH_HOST,
    WORK,
    Cluster,
    LocalCopy,
    Meet,
    OnNode,
    Reduction,
    Site,
)
from mpigpushare.algorithms.moves import OUT, X
from mpigpushare.arrays import dtypes
from mpigpushare.collectives import ragged
from mpigpushare.collectives.kinds import COLLECTIVES, ROOTED, kind_of
from mpigpushare.transport import internode as transport
from tests.support import reference

ROUTES = (ON_CPUS, THROUGH_HOST, ON_DEVICES)
FLOAT = np.dtype("f4")


def kind_for(name, root):
    return kind_of(
        name,
        dtypes.of(FLOAT),
        "sum" if name in reference.REDUCING else None,
        root if name in ROOTED else None,
        root + 1,
    )


class Player:
    """One rank. It runs its rounds in the transport's order, and stops wherever a real one could have to wait."""

    def __init__(self, game, site, x, out, rounds):
        self.game, self.site, self.rounds = game, site, rounds
        private = np.full(site.staging_bytes, 255, "u1")
        staging = private if site.route == ON_DEVICES else game.stagings.setdefault(site.node, private)
        self.memory = {X: x, OUT: out, WORK: np.full(site.work_bytes, 255, "u1"), STAGING: staging}
        self.meetings, self.late_copies = 0, []

    def at(self, place, nbytes):
        found = self.memory[place[0]][place[1] :][:nbytes]
        assert place[1] >= 0 and len(found) == nbytes
        return found

    def play(self):
        earlier, delivering = None, []
        this = next(self.rounds, None)
        yield from self.run(this.load) if this else ()
        while this:
            yield from self.run(this.ready)
            collecting = self.post(this.collect, "collect")
            if following := next(self.rounds, None):
                yield from self.run(following.load)
            yield from self.unload(earlier, delivering) if earlier else ()
            yield from self.complete(collecting)
            yield from self.run(this.reduction)
            delivering = self.post(this.deliver, "deliver")
            earlier, this = this, following
        yield from self.unload(earlier, delivering) if earlier else ()
        self.finish_copies()

    def unload(self, this, delivering):
        yield from self.complete(delivering)
        self.finish_copies()
        yield from self.run(this.unload, are_copies_late=self.site.route != ON_DEVICES)

    def finish_copies(self):
        while self.late_copies:
            self.copy(self.late_copies.pop())

    def copy(self, copy):
        self.at(copy.target, copy.nbytes)[:] = self.at(copy.source, copy.nbytes)
        self.game.copied[self.site.rank, copy.source[0], copy.target[0]] += copy.nbytes

    def run(self, actions, are_copies_late=False):
        for action in actions:
            yield
            if type(action) is LocalCopy and action.nbytes:
                (self.late_copies.append if are_copies_late else self.copy)(action)
            elif type(action) is Reduction and action.nbytes:
                totals = np.add.accumulate([self.at(place, action.nbytes).view(FLOAT) for place in action.sources])
                for place, total in zip(action.targets, totals[-len(action.targets) :], strict=True):
                    self.at(place, action.nbytes).view(FLOAT)[:] = total
            elif type(action) in (Meet, OnNode):
                yield from self.meet(action)

    def meet(self, action):
        self.meetings += 1
        present = self.game.meetings[self.site.node, self.meetings]
        present[self.site.local] = self, action
        if len(present) == self.site.size:
            assert len({(type(each), getattr(each, "name", None)) for _, each in present.values()}) == 1
            if type(action) is OnNode:
                on_node([present[local] for local in range(self.site.size)])
        while len(present) < self.site.size:
            yield "waiting"

    def post(self, exchange, tag):
        rank, requests = self.site.rank, []
        for side, messages in enumerate(exchange):
            for peer, at, nbytes in messages:
                assert nbytes and self.site.cluster.node_of[peer] != self.site.node
                requests.append(request := {"data": self.at((STAGING, at), nbytes)})
                self.game.match((peer, rank, tag) if side else (rank, peer, tag), side, request)
        return requests

    def complete(self, requests):
        while not all("done" in request for request in requests):
            yield "waiting"


def ragged_results(name, arrays, counts, root):
    found = [reference.ragged_parts(name, arrays, counts, rank, root) for rank in range(len(arrays))]
    return [parts and np.concatenate(parts) for parts in found]


def on_node(present):
    """Run a collective of a node's GPUs."""
    name, size, root = present[0][1].name, len(present), present[0][1].root
    xs = [player.at((action.space, action.x[0]), action.x[1]).view(FLOAT).copy() for player, action in present]
    if name in reference.RAGGED:
        results = ragged_results(name, xs, [np.array(action.counts or ()) // 4 for _, action in present], root)
    else:
        xs = [x.reshape(size, -1) if name in reference.BY_RANK else x for x in xs]
        assert len({x.shape for x in xs}) == 1
        results = [reference.result(name, xs, r, root=root or 0) for r in range(size)]
    for (player, action), result in zip(present, results, strict=True):
        if result is not None:
            player.at((action.space, action.out[0]), action.out[1]).view(FLOAT)[:] = result.ravel()


class Game:
    def __init__(self, rng):
        self.rng, self.stagings, self.moving = rng, {}, []
        self.meetings, self.unmatched = collections.defaultdict(dict), collections.defaultdict(list)
        self.copied, self.crossed = collections.Counter(), collections.Counter()

    def match(self, key, side, request):
        if not self.unmatched[key, 1 - side]:
            self.unmatched[key, side].append(request)
            return
        other = self.unmatched[key, 1 - side].pop(0)
        self.moving.append((other, request) if side else (request, other))
        self.crossed[key[:2]] += len(request["data"])

    def play(self, players):
        """Let one rank or message after another get as far as it likes. A send ends only with its receive."""
        playing, waiting = [player.play() for player in players], set()
        while playing:
            assert self.moving or len(waiting) < len(playing), "deadlock"
            if self.moving and (self.rng.random() < 0.2 or len(waiting) == len(playing)):
                self.rng.shuffle(self.moving)
                for _ in range(self.rng.randint(1, len(self.moving))):
                    send, receive = self.moving.pop()
                    assert len(send["data"]) == len(receive["data"])
                    receive["data"][:], send["done"], receive["done"] = send["data"], True, True
                waiting.clear()
                continue
            each = self.rng.choice([each for each in playing if each not in waiting])
            for _ in range(self.rng.choice((1, 5, 1000))):
                state = next(each, "ended")
                if state == "waiting":
                    waiting.add(each)
                    break
                waiting.clear()
                if state:
                    playing.remove(each)
                    break
        assert not self.moving and not any(self.unmatched.values())


def settle_own(cluster, rows, offers=None):
    """Return every rank's Lengths in an alltoallv."""
    size, barrier, found = cluster.size, threading.Barrier(cluster.size), {}
    boxes = [[None] * size for _ in range(2)]

    def settle(rank):
        def exchange(step, data, part):
            boxes[step][rank] = data
            barrier.wait(10)
            return b"".join(each[part] for each in boxes[step])

        own = ragged.attachment(tuple(rows[rank]), size, sum(rows[rank]), offers[rank] if offers else ragged.ANY_ROWS)
        found[rank] = ragged.settle_own(
            own,
            cluster.ranks_of[cluster.node_of[rank]],
            lambda data: exchange(0, data, slice(8 * rank, 8 * rank + 8)),
            lambda data: exchange(1, data, slice(None)),
        )

    threads = [threading.Thread(target=settle, args=(rank,)) for rank in range(size)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    return [found[rank] for rank in range(size)]


def by_nodes(cluster, name, arrays, rank, root):
    """Return a rank's result, if each node reduces its own ranks and the nodes' results are reduced in order."""
    if name in reference.REDUCING:
        if (last := {"scan": rank, "exscan": rank - 1}.get(name, cluster.size)) < 0:
            return None
        reductions = [
            reference.reduce([arrays[r] for r in ranks if r <= last]) for ranks in cluster.ranks_of if ranks[0] <= last
        ]
        total = reference.reduce(reductions)
        return None if name == "reduce" and rank != root else total[rank] if name == "reduce_scatter" else total
    return reference.result(name, arrays, rank, root=root)


def random_cluster(rng, most_nodes=4):
    node_of = [node for node in range(rng.randint(2, most_nodes)) for _ in range(rng.choice((1, 2, 2, 3, 5)))]
    if rng.random() < 0.5:
        rng.shuffle(node_of)
    return Cluster([[*dict.fromkeys(node_of)].index(node) for node in node_of])


def play(rng, name, cluster, routes, length, scale, root=0, in_place=False):
    """Play a collective on arrays of so many elements for each segment, check all results, and return the Game."""
    size, ranks, kind, counts = cluster.size, range(cluster.size), kind_for(name, root), [None] * cluster.size
    if COLLECTIVES[name].pattern.ragged:
        rows = [[rng.choice((0, 0, 1, rng.randint(0, length), length)) for _ in ranks] for _ in ranks]
        if name == "scatterv":
            rows = [row if r == root else [0] * size for r, row in enumerate(rows)]
        arrays = [reference.random(r, (sum(rows[r]) if kind.pattern.scatters else rows[r][0],), FLOAT) for r in ranks]
        expected = ragged_results(name, arrays, rows, root)
        if kind.pattern.scatters:
            counts = [lengths.counts for lengths in settle_own(cluster, rows)]
        else:
            posted = [word for array in arrays for word in ragged.attachment(None, size, len(array), ragged.ANY_ROWS)]
            counts = [ragged.settle(posted, r, size, False).counts for r in ranks]
    else:
        arrays = reference.inputs(size, (size, length) if name in reference.BY_RANK else (length,), FLOAT, length)
        expected = [by_nodes(cluster, name, arrays, rank, root) for rank in ranks]
    game, players, is_large = Game(rng), [], rng.random() < 0.5
    for rank, array, result in zip(ranks, arrays, expected, strict=True):
        x = array.copy().reshape(-1).view("u1")
        out = None if result is None else np.full(result.nbytes, 255, "u1")
        if in_place and result is not None and not counts[rank]:
            if len(out) > len(x):
                out.reshape(size, -1)[rank], x = x, out.reshape(size, -1)[rank]
            else:
                out = x if len(out) == len(x) else x.reshape(size, -1)[rank]
        site = Site(cluster, rank, routes[cluster.node_of[rank]], scale, is_large)
        rounds = internode.rounds(site, kind, 4 if counts[rank] else len(x), counts[rank], rng.random() < 0.5)
        players.append(Player(game, site, None if kind.pattern.from_root and rank != root else x, out, rounds))
    with np.errstate(all="ignore"):
        game.play(players)
    for player, result in zip(players, expected, strict=True):
        if result is not None:
            found = player.memory[OUT].view(FLOAT).reshape(result.shape)
            reference.assert_same_bits(found, result, f"{name} of {length} on {cluster.node_of} by {routes}")
    return game


@pytest.mark.parametrize("name", COLLECTIVES)
def test_any_placement_length_and_routes_give_the_bits_of_a_reduction_by_nodes(name):
    for seed in range(25):
        rng = random.Random(f"{name} {seed}")
        cluster = random_cluster(rng)
        routes = [rng.choice(ROUTES) for _ in cluster.ranks_of]
        most = 400 if name in reference.BY_RANK or "gather" in name or name in reference.RAGGED else 3000
        length = rng.choice((1, 3, rng.randrange(1, 60), rng.randrange(most), rng.randrange(most)))
        play(rng, name, cluster, routes, length, rng.choice((256, 1024)), rng.randrange(cluster.size), seed % 3 == 0)


def test_a_rank_that_reaches_a_short_last_round_leaves_a_slow_neighbours_slot_alone(monkeypatch):
    """A node that gets no common result does not meet in every round."""
    cluster, complete = Cluster([0, 0, 1, 1, 2, 2]), Player.complete

    def slowly(player, requests):
        yield from [None] * 3000 * (player.site.rank == 2)
        yield from complete(player, requests)

    monkeypatch.setattr(Player, "complete", slowly)
    for seed in range(6):
        play(random.Random(seed), "reduce_scatter", cluster, [THROUGH_HOST] * 3, 340 + 50 * seed, 1024)


@pytest.mark.parametrize("route", [THROUGH_HOST, ON_DEVICES])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_no_more_passes_through_a_ranks_staging_than_crosses_between_nodes(name, route):
    cluster, nbytes = Cluster([0, 0, 0, 1, 1, 1]), 4 * 600
    game = play(random.Random(name), name, cluster, [route] * 2, nbytes // 4, 1024)
    for node, ranks in enumerate(cluster.ranks_of):
        sent, received = (sum(n for pair, n in game.crossed.items() if pair[side] in ranks) for side in (0, 1))
        loaded = sum(game.copied[r, space, STAGING] for r in ranks for space in (X, WORK))
        unloaded = [game.copied[r, STAGING, OUT] for r in ranks]
        if name in reference.REDUCING:  # the node's reduction, which meets the others' there
            assert loaded == nbytes * {"reduce_scatter": 6, "scan": 3 if node else 1, "exscan": 5}.get(name, 1)
        elif name.startswith("allgather") or name == "bcast":
            is_root = name == "bcast" and not node and route == ON_DEVICES
            assert (loaded, unloaded) == (sent, [sent if is_root else received] * 3)
        else:
            assert (loaded, sum(unloaded)) == (sent, received)


@pytest.mark.parametrize(
    ("name", "most"), [("allreduce", 2 * 3 / 4), ("reduce", 1.5), ("bcast", 1), ("allgather", 6), ("reduce_scatter", 6)]
)
def test_no_node_and_no_rank_carries_more_than_its_share(name, most):
    cluster, nbytes = Cluster([node for node in range(4) for _ in range(2)]), 4 * 3072
    game = play(random.Random(name), name, cluster, [THROUGH_HOST] * 4, nbytes // 4, 1536)
    for side, rank in itertools.product((0, 1), range(cluster.size)):
        assert sum(n for pair, n in game.crossed.items() if pair[side] == rank) <= most * nbytes / 2


@pytest.mark.parametrize(
    ("nbytes", "is_large", "halves"), [(16 << 20, True, True), (2 << 20, True, False), (16 << 20, False, False)]
)
def test_two_nodes_each_reduce_half_of_a_gpu_array_of_several_rounds(nbytes, is_large, halves):
    for rank in range(4):
        site = Site(Cluster([0, 0, 1, 1]), rank, THROUGH_HOST, transport.WINDOW_BYTES, is_large)
        rounds = list(internode.rounds(site, kind_for("allreduce", 0), nbytes, None))
        assert sum(reduction.nbytes for each in rounds for reduction in each.reduction) == nbytes // (
            4 if halves else 2
        )
        assert sum(n for each in rounds for *_, n in (*each.collect.sends, *each.deliver.sends)) == nbytes // 2
        assert any(each.deliver.sends for each in rounds) == halves


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_ranks_part_of_the_staging_is_placed_near_its_gpu(size):
    for rank in range(size):
        site = Site(Cluster([0] * size + [1] * size), rank, THROUGH_HOST, transport.WINDOW_BYTES, True)
        users, eighths = site.users(), [site.held_bytes * eighth // 8 for eighth in range(1, 8)]
        for slot in site.slots:
            starts = slot.common + rank * site.held_bytes, slot.held, slot.terms
            found = {users[(start + at) * len(users) // site.staging_bytes] for start in starts for at in eighths[1:-1]}
            assert found == {rank}


def test_relays_bring_every_record_to_every_rank():
    for seed in range(40):
        cluster = random_cluster(random.Random(seed), most_nodes=11)
        orders, exchanges = zip(*[internode.relays(cluster, rank, 1) for rank in range(cluster.size)], strict=True)
        held = [(cluster.ranks_of[node] + [None] * cluster.size)[: cluster.size] for node in cluster.node_of]
        assert 2 ** (len(exchanges[0]) - 1) < len(cluster.ranks_of)
        for step in zip(*exchanges, strict=True):
            sent = {(r, peer): held[r][at:][:length] for r, each in enumerate(step) for peer, at, length in each.sends}
            for rank, (_, ((peer, at, length),)) in enumerate(step):
                held[rank][at : at + length] = sent.pop((peer, rank))
            assert not sent
        assert held == list(orders) and all(sorted(order) == list(range(cluster.size)) for order in orders)


def test_every_rank_learns_whose_out_is_wrong():
    cluster, rows = Cluster([0, 1, 0]), [[1, 9, 2], [3, 0, 0], [4, 1, 0]]
    for offers, wrong in ([8, 10, 2], []), ([8, 11, ~2], [1]), ([8, ragged.ANY_ROWS, 2], []), ([~9, ~10, ~1], [2]):
        found = settle_own(cluster, rows, offers)
        assert [(each.rows, list(each.wrong), each.counts.most) for each in found] == [([8, 10, 2], wrong, 12)] * 3
        assert [each.counts.longest for each in found] == [4, 0, 4]


def work_of(action):
    """Count the lines of Python that an action runs, and its calls of built-in functions."""
    counter, earlier = itertools.count(), (sys.gettrace(), sys.getprofile())

    def trace(frame, event, argument):
        next(counter)
        return trace

    sys.settrace(trace)
    sys.setprofile(lambda frame, event, argument: event == "c_call" and next(counter))
    try:
        action()
    finally:
        sys.settrace(earlier[0])
        sys.setprofile(earlier[1])
    return next(counter)


def plan(name, node_of, route, total):
    """Work out one rank's rounds, from what it is told, for arrays that have some bytes in all."""
    size, kind, told, rows = (
        len(node_of),
        kind_for(name, len(node_of) // 2 if name == "scatterv" else 1),
        [],
        total // len(node_of) // 4,
    )
    site, counts = Site(Cluster(node_of), size // 2, route, transport.WINDOW_BYTES, route != ON_CPUS), None

    def tell(data):
        told.append(data)
        return data

    if name in ("alltoallv", "scatterv"):
        own = ragged.attachment((rows,) * size, size, rows * size, rows * size)
        counts = ragged.settle_own(own, site.neighbours, tell, lambda data: tell(data * size)).counts
    elif name in reference.RAGGED:
        posted = ragged.attachment(None, size, rows, rows * size) * size
        tell(bytes(8 * len(posted)))
        counts = ragged.settle(posted, site.rank, size, False).counts
    is_one_of_many = "gather" in name or "scan" in name  # whose x travels whole, from every rank or node
    assert list(internode.rounds(site, kind, 4 if counts else 4 * rows if is_one_of_many else total, counts))
    assert internode.relays(site.cluster, site.rank, 64)
    assert sum(map(len, told)) <= 40 * size


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_ranks_planning_grows_at_most_linearly_with_the_ranks(name):
    """On nodes of eight, on uneven nodes whose ranks alternate, and for arrays of several rounds."""
    for route, node_of, total, sizes in (
        (THROUGH_HOST, lambda rank, size: rank // 8, lambda size: 4 * size, (64, 1024, 16384)),
        (ON_CPUS, lambda rank, size: rank % (size // 8 + 1), lambda size: 4 * size, (64, 1024)),
        (ON_DEVICES, lambda rank, size: rank // 8, lambda size: 16 << 20, (64, 1024, 16384)),
    ):
        placements = [[node_of(rank, size) for rank in range(size)] for size in sizes]
        work = [work_of(functools.partial(plan, name, each, route, total(len(each)))) for each in placements]
        assert all(less < more <= 17 * less for less, more in itertools.pairwise(work)), work
