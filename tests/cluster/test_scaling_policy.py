"""When a run grows, shrinks and restarts, decided without Ray."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, Nodes
from orchestrator.cluster.pool_autoscaler import Load, PoolAutoscaler
from orchestrator.cluster.scaling_policy import ScalingPolicy
from orchestrator.cluster.sizing import ScalingPlan, fit, judge, place_workers
from orchestrator.driver.failures import Cause, Failures
from orchestrator.job import Resources

GPU, CPU = Nodes(1, 4, 1), Nodes(1, 4, 0)


class Running:
    """A job on named nodes, with its processes placed as Ray might."""

    def __init__(self, nodes, scaled=(), **wanted):
        self.nodes, self.scaled, self.leaving, self.now, self.bundles = nodes, scaled, set(), 0, []
        self.request = judge(Resources(**wanted), 8, self.snapshot().capacity())
        plan = fit(self.request, self.snapshot().capacity())
        self.autoscaler = PoolAutoscaler()
        self.policy = ScalingPolicy(self.request, plan, self.autoscaler, outage_seconds=120)
        self.policy.worth_growing = True
        self.policy.workers = {rank: self.place(plan.cpus_each, plan.gpus_each) for rank in range(plan.workers)}
        self.open(plan)

    def snapshot(self):
        free = {name: Counter(CPU=node.cpus, GPU=node.gpus) for name, node in self.nodes.items()}
        for bundle in self.bundles:
            free.get(bundle.node, Counter()).subtract(CPU=bundle.cpus, GPU=bundle.gpus)
        return ClusterSnapshot(dict(self.nodes), free, self.leaving, self.scaled)

    def place(self, cpus, gpus=0):
        free = self.snapshot().free
        fitting = [name for name in free if free[name]["CPU"] >= cpus and free[name]["GPU"] >= gpus]
        self.bundles.append(Bundle(next(name for name in fitting if name not in self.leaving), cpus, gpus))
        return self.bundles[-1]

    def open(self, plan):
        self.bundles = list(self.policy.workers.values())
        self.policy.opened(plan)
        self.policy.actors = {str(number): self.place(plan.cpus_each_actor) for number in range(plan.actors)}
        for number in range(plan.sizes[1]):
            self.policy.actors[f"encoder {number}"] = self.place(0, plan.encoders.gpus)

    def train(self, seconds, noise=0.0, most=math.inf, **needs):
        """`needs` are the actors that workers who never wait would keep busy. Returns the pools' size each second."""
        sizes, chance = [], random.Random(0)
        for _ in range(seconds):
            decoders, encoders = self.policy.plan.sizes
            now = {stage: need * chance.uniform(1 - noise, 1 + noise) for stage, need in needs.items()}
            rooms = {"decode": decoders, "pool": encoders, "fetch": 3 * decoders}
            rate = min(1, most, *(rooms[stage] / need for stage, need in now.items()))
            spent = {stage: need * rate for stage, need in now.items()}
            spent |= {"fetch": 3 * decoders} if rate == most else {}  # reads queue up behind one link
            self.policy.stepped(Load(5, 100 * rate, 1, 1 - rate, spent))
            if decision := self.decide(1):
                self.open(decision.plan)
            sizes.append(self.policy.plan.sizes)
        return sizes

    def decide(self, within):
        for _ in range(within):
            self.now += 1
            if decision := self.policy.decide(self.snapshot(), [], self.now):
                return decision
        return None


def test_nodes_that_arrive_together_cost_one_restart():
    run = Running({"a": GPU}, workers=(1, 4))
    assert run.decide(60) is None
    for name in "bc":
        run.nodes[name] = GPU
        assert run.decide(6) is None
    assert run.decide(6)[:2] == ("grow", "There is room for 3 workers")


def test_a_run_near_its_end_or_of_a_fixed_size_is_left_alone():
    ending, fixed = Running({"a": GPU}, workers=(1, 4)), Running({"a": GPU}, workers=1, cpus_per_worker=3)
    ending.policy.worth_growing = False
    for run in (ending, fixed):
        run.nodes["b"] = GPU
        assert run.decide(60) is None


@pytest.mark.parametrize(
    ("node", "notice", "kind"),
    [("a", True, "restart"), ("a", False, "abandon"), ("b", True, "reopen"), ("b", False, "rebuild")],
)
def test_what_the_loss_of_a_node_costs(node, notice, kind):
    run = Running({"a": GPU, "b": CPU})
    assert run.policy.plan.actors == 7
    run.leaving.add(node) if notice else run.nodes.pop(node)
    decision = run.decide(1)
    assert decision.kind == kind and (node == "a" or decision.plan.actors == 3)


def test_a_stall_is_rebuilt_later_each_time_and_never_before_an_outage_is_given_up_on():
    run = Running({"a": GPU})
    for seconds, rebuilt in ((170, False), (190, True), (190, False), (370, True)):
        run.policy.starved_seconds = seconds
        decision = run.decide(1)
        assert (decision is not None and decision.kind == "rebuild") == rebuilt
        run.open(run.policy.plan)


def test_actors_whose_cpus_another_job_took_are_rebuilt_smaller_within_about_a_minute():
    run = Running({"a": GPU, "b": CPU})
    run.policy.actors = {name: bundle for name, bundle in run.policy.actors.items() if bundle.node == "a"}
    run.policy.starved_seconds = 61
    assert run.decide(1).plan.actors == 3


def test_pools_grow_onto_a_node_that_was_avoided_and_is_back():
    run = Running({"a": GPU})
    run.policy.plan, run.nodes["b"] = replace(run.policy.plan, avoid=frozenset("bc")), CPU
    assert run.decide(15).plan.avoid == {"c"}


def test_without_pools_only_the_workers_grow():
    run = Running({"a": GPU}, scaled=[Nodes(2, 4, 1), Nodes(50, 4, 0)], workers=(1, 2), cpus_per_worker=8)
    run.policy.closed()
    run.bundles, run.policy.starved_seconds = list(run.policy.workers.values()), 1000
    run.nodes["b"] = CPU
    assert run.decide(60) is None and run.policy.wanted == [{"GPU": 1}]
    run.nodes["c"] = GPU
    assert run.decide(5).kind == "grow"
    run.policy.growing = True
    assert run.decide(60) is None


def test_pools_that_have_ended_are_planned_for_the_nodes_that_are_left():
    run = Running({"a": GPU, "b": CPU})
    run.policy.closed()
    run.bundles = list(run.policy.workers.values())
    del run.nodes["b"]
    assert run.decide(15).plan.actors == 3 and run.decide(60) is None


def test_a_new_worker_starts_though_the_pools_hold_the_cpus_and_they_then_shrink():
    run = Running({"a": Nodes(1, 8, 1)}, workers=(1, 2))
    run.nodes["a"] = Nodes(1, 8, 2)  # another job has ended
    plan, old = run.decide(5).plan, list(run.policy.workers.values())
    new = place_workers(plan, old, run.snapshot())
    assert new == [Bundle("a", 0, 1)]
    run.bundles += new
    run.policy.regrouped(replace(run.policy.plan, workers=2), old + new)
    run.policy.worth_growing = True
    assert len(run.policy.actors) == 7 and changes(run.train(60, decode=5.9)) == [7, 6]


@pytest.mark.parametrize(("gpus", "nodes"), [(1, "bbbac"), (0, "bacba")])
def test_gpu_workers_keep_together_and_cpu_workers_apart(gpus, nodes):
    totals = {"head": Nodes(1, 0, 0), "a": Nodes(1, 4, 1), "b": Nodes(1, 8, 3), "c": Nodes(1, 2, 1)}
    snapshot = ClusterSnapshot(totals, {name: {"CPU": one.cpus, "GPU": one.gpus} for name, one in totals.items()})
    placed = place_workers(ScalingPlan(5 + gpus, gpus, 1, 1), [], snapshot)
    assert "".join(bundle.node for bundle in placed) == nodes


def changes(sizes, pool=0):
    return [size for size, _ in itertools.groupby(one[pool] for one in sizes)]


def test_a_starved_job_asks_for_cpus_and_gives_them_back_if_they_do_not_help():
    run = Running({"a": GPU}, scaled=[GPU, Nodes(50, 4, 0)])
    run.train(25, decode=2.6)
    assert run.policy.wanted == []
    run.train(25, most=0.5, decode=1)
    assert len(run.policy.wanted) == 4
    run.nodes["b"] = CPU
    assert changes(run.train(300, most=0.5, decode=1)) == [3, 7, 3]  # so the link to storage is the limit
    assert not run.policy.wanted
    assert changes(run.train(400, decode=6)) == [3, 7]  # the link has recovered, and more actors are tried again


@settings(max_examples=25)
@given(st.floats(0.05, 28), st.sampled_from([0, 0.15]), st.booleans())
def test_auto_settles_within_a_minute_on_hardly_more_than_is_needed_and_stays(need, noise, on_gpu):
    run = Running({"a": Nodes(1, 40, int(on_gpu))})
    sizes = run.train(600, noise, decode=need)
    settled, fewest = sizes[-1][0], math.ceil(need * (1 + noise / 2))
    assert need * 0.98 <= settled <= max(fewest + 1, 1.25 * fewest)
    assert len(changes(sizes)) <= 4 and (noise or changes(sizes[60:]) == [settled])


def test_a_warm_cache_gives_the_cpus_and_the_encoders_gpus_back():
    run = Running({"a": Nodes(1, 32, 8)}, workers=2, encoders={"actors": [1, 6]})
    assert run.train(60, decode=19, pool=3.5)[-1] == (21, 4)
    assert run.train(40, decode=0.2, pool=0.01)[-1] == (1, 1)
    assert run.train(60, decode=5, pool=20)[-1][1] == 6


def test_ranges_and_numbers_bound_the_pools():
    ranged, fixed = (Running({"a": Nodes(1, 32, 2)}, cpus_per_worker=one) for one in ((2, 10), 3))
    assert changes(ranged.train(60, decode=40) + ranged.train(60, decode=0.1)) == [16, 20, 4]
    assert changes(fixed.train(60, decode=40) + fixed.train(60, decode=0.1)) == [6]


def test_the_pools_follow_a_change_in_the_workers():
    run = Running({"a": Nodes(1, 64, 2)}, workers=(1, 8))
    assert run.train(60, decode=5.4)[-1] == (6, 0)
    run.nodes["b"] = Nodes(1, 64, 4)
    assert run.decide(15).kind == "grow"
    assert str(fit(run.request, run.snapshot().capacity(run.bundles), run.autoscaler.demand)).endswith(
        "by 18 CPU actors"
    )


def test_a_need_that_comes_and_goes_is_followed_down_more_slowly_each_time():
    run = Running({"a": Nodes(1, 32, 1)})
    sizes = [size for _ in range(20) for need in (10, 1) for size in run.train(30, decode=need)]
    assert changes(sizes[400:]) == [11]


@pytest.mark.parametrize(("low", "high"), [(1.75, 2.2), (1.9, 3.4), (2.6, 3.2), (7, 10)])
def test_a_need_that_drifts_within_a_minute_is_met_by_one_size(low, high):
    run = Running({"a": Nodes(1, 32, 0)})
    first = high if high > 1.3 * low else low  # no headroom foresees a larger rise
    needs = [first, first, *[low, low, high] * 6]
    sizes = [size for need in needs for size in run.train(15, decode=need)]
    settled = sizes[-1][0]
    assert changes(sizes[30:]) == [settled] and high <= settled <= math.ceil(high) + 1


def test_a_need_that_stays_somewhat_lower_is_followed_after_a_minute():
    run = Running({"a": Nodes(1, 32, 1)})
    assert run.train(60, decode=19)[-1] == (21, 0)
    assert changes(run.train(45, decode=12.5)) == [21]
    assert changes(run.train(45, decode=12.5)) == [21, 14]


def test_growth_is_not_judged_against_the_backlog_that_the_smaller_pool_had_built_up():
    run = Running({"a": Nodes(1, 32, 0)})
    for _ in range(8):  # one actor seems to do the work of two
        run.policy.stepped(Load(5, 200, 1, 0.1, {"decode": 2}))
    run.open(run.decide(5).plan)
    assert run.policy.plan.actors == 3
    for _ in range(8):  # the images have become costlier too
        run.policy.stepped(Load(5, 200, 1, 0.1, {"decode": 3}))
    assert run.autoscaler.demand.actors == 4


@pytest.mark.parametrize("late", [0, 2, 4])
def test_the_wait_for_a_larger_pool_is_not_held_against_it_however_late_the_timings_come(late):
    def step(seconds, **marks):
        """The model takes 0.3 s of it, and decoding 1.5 s of one actor."""
        run.policy.stepped(Load(1, 6, seconds, seconds - 0.3, {"decode": 1.5, **marks}))

    run = Running({"a": GPU}, scaled=[Nodes(1, 4, 0)])
    plan = run.policy.plan
    run.open(replace(plan, actors=1))
    for _ in range(6):
        step(1.5)
    run.open(replace(plan, actors=3))
    for _ in range(late):
        step(1.5)
    step(12, resized=1)
    for _ in range(30):
        step(0.5)
    assert run.autoscaler.demand.actors == 6


def test_a_wait_that_idle_actors_do_not_cause_adds_none():
    run = Running({"a": Nodes(1, 32, 1)})
    for _ in range(60):
        run.policy.stepped(Load(5, 50, 1, 0.5, {"decode": 2}))
        assert run.decide(1) is None


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(1, 4), st.sampled_from(["auto", 1, 2]), st.data()
)
def test_after_any_loss_the_pools_fit_and_stay_as_they_are(cpus, high, cpus_per_worker, data):
    nodes = {str(number): Nodes(1, one, 0) for number, one in enumerate(cpus)}
    run = Running(nodes, workers=(1, high), cpus_per_worker=cpus_per_worker)
    assert run.decide(30) is None
    del run.nodes[data.draw(st.sampled_from(sorted(nodes)))]
    if (decision := run.decide(1)) and decision.kind == "rebuild":
        run.open(decision.plan)  # fails if an actor has no room
        assert decision.plan.actors >= 1 and run.decide(30) is None


def test_the_failure_budget():
    died, raised = Cause("its process died.", True), Cause("KeyError: 3.", False)
    failures = Failures(2)
    assert [failures.allow(died, step) for step in (0, 0, 500, 500, 500)] == [True, True, True, True, False]
    assert [failures.allow(raised, 1000) for _ in range(2)] == [True, False]
    assert not Failures(0).allow(died, 0)


def test_workers_give_up_a_gpu_when_the_encoders_node_is_lost():
    run = Running(dict.fromkeys("abcd", GPU), workers=(1, 3), encoders={"actors": 1})
    del run.nodes["d"]
    assert run.decide(1).kind == "restart"
    assert fit(run.request, run.snapshot().capacity(run.bundles)).workers == 2
