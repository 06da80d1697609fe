"""Which execution gets which part, and how pools are divided among executions."""

import random

import pytest

from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
from orchestrator.cluster.placement import Share, actors_by_node, shares_of
from orchestrator.cluster.sizing import Pool, ScalingPlan
from orchestrator.stream.parts import PATIENCE_SECONDS, Part, PartKey, PartQueue


def queue_of(*nodes):
    queue = PartQueue()
    for block, node in reversed(list(enumerate(nodes))):
        queue.add(Part(PartKey(0, block, 0, 0), b"", node, since=0))
    return queue


def taken(queue, node, served=("a", "b"), is_idle=True, now=0):
    return [part.key.block for part in iter(lambda: queue.take(node, served, is_idle, now), None)]


def test_a_node_takes_its_own_parts_and_those_of_no_node_in_order():
    queue = queue_of("b", "a", None, "gone", "a")
    assert taken(queue, "a") == [1, 2, 3, 4]
    assert queue.first.node == "b"


def test_only_idle_actors_take_another_nodes_part_and_only_once_it_has_waited():
    queue = queue_of("b", "a", "b")
    assert taken(queue, "a", is_idle=False, now=PATIENCE_SECONDS) == [1]
    assert taken(queue, "a", now=PATIENCE_SECONDS / 2) == []
    assert taken(queue, "a", now=PATIENCE_SECONDS) == [0, 2]
    assert queue.first is None


@pytest.mark.parametrize(("moved_seconds", "patience"), [(0.5, 0.5), (1, 0.5), (4, 6.5)])
def test_a_part_waits_longer_by_twice_what_moving_one_has_lately_cost(moved_seconds, patience):
    queue = queue_of("a", "b")
    for seconds in (1, moved_seconds):
        queue.delivered(queue.take("a", "ab", True, now=1), now=1 + seconds)
    for since, expected in ((10, patience), (100, PATIENCE_SECONDS)):
        queue.add(Part(PartKey(0, 2, 0, 0), b"", "b", since))
        assert (taken(queue, "a", now=since + expected - 0.1), taken(queue, "a", now=since + expected)) == ([], [2])


def snapshot(leaving=(), **nodes):
    totals = {name: Nodes(1, cpus, gpus) for name, (cpus, gpus) in nodes.items()}
    return ClusterSnapshot(totals, {name: {"CPU": own.cpus} for name, own in totals.items()}, leaving)


def test_actors_go_evenly_to_the_cpu_nodes_and_then_to_the_gpu_nodes():
    cluster = snapshot(["going"], gpu=(64, 8), a=(4, 0), b=(2, 0), head=(0, 0), going=(8, 0))
    assert actors_by_node(ScalingPlan(8, 1, 4, 1), cluster) == {"a": 2, "b": 2}
    assert actors_by_node(ScalingPlan(8, 1, 9, 1), cluster) == {"a": 4, "b": 2, "gpu": 3}
    assert actors_by_node(ScalingPlan(8, 1, 3, 1, avoid=frozenset("a")), cluster) == {"b": 2, "gpu": 1}
    assert actors_by_node(ScalingPlan(8, 1, 3, 0), cluster) == {"gpu": 3}


def test_there_is_an_execution_beside_each_nodes_shards_unless_encoders_follow():
    nodes = {"a": 3, "b": 2}
    assert shares_of(ScalingPlan(2, 1, 6, 1), nodes, True) == [Share(3, 0, "a"), Share(2, 0, "b"), Share(1)]
    assert shares_of(ScalingPlan(2, 1, 5, 1), nodes, False) == [Share(5)]
    assert shares_of(ScalingPlan(2, 1, 5, 1, Pool(2, 1)), nodes, True) == [Share(5, 2)]
    assert len(shares_of(ScalingPlan(64, 1, 20, 1), {}, False)) == 4


def test_the_shares_add_up_to_the_plan_and_each_has_both_pools():
    generator = random.Random(0)
    for _ in range(300):
        pool = generator.choice([None, Pool(generator.randint(1, 40), 1)])
        plan = ScalingPlan(generator.randint(0, 256), 1, generator.randint(1, 300), generator.choice([0, 0.5, 1]), pool)
        cluster = snapshot(**{name: (generator.randint(0, 64), generator.randint(0, 1)) for name in "abcd"})
        shares = shares_of(plan, actors_by_node(plan, cluster), generator.random() < 0.5)
        assert (sum(one.actors for one in shares), sum(one.encoders for one in shares)) == plan.sizes
        assert all(one.actors and bool(one.encoders) == bool(pool) for one in shares)
