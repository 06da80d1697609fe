"""The model stages' pools: the room that they take, when they are resized, and the advice that names them."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator import Job, JobError
from orchestrator.api.tuning import Tuning
from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, Nodes
from orchestrator.cluster.pool_autoscaler import Load
from orchestrator.cluster.sizing import ScalingPlan, fit, fit_fill, judge, place_workers
from orchestrator.cluster.stage_policy import StagePolicy
from orchestrator.cluster.stage_pools import STAGE_POOLS, pools_of, reserving
from orchestrator.job import Resources, Stage
from orchestrator.sources.stage_calls import load_stage
from orchestrator.sources.user_stages import Stages
from orchestrator.telemetry.diagnosis import RunContext, diagnose
from orchestrator.telemetry.timings import RankTimings, row_of


class Model:
    def __call__(self, image):
        return ""


def staged(*keys):
    return Stages.of([Stage(**load_stage(Stage(caption=Model, **own))) for own in keys])


def cluster(*nodes, used=(), scaled=()):
    totals = {str(at): Nodes(1, *node) for at, node in enumerate(nodes)}
    free = {name: {"CPU": one.cpus, "GPU": one.gpus} for name, one in totals.items()}
    for node, cpus, gpus in used:
        free[node] = {"CPU": free[node]["CPU"] - cpus, "GPU": free[node]["GPU"] - gpus}
    return ClusterSnapshot(totals, free, (), scaled)


def planned(snapshot, stage, **resources):
    request = judge(Resources(**resources), 8, snapshot.capacity(), staged(stage))
    room = reserving(snapshot, request.stages)
    return fit(request, room.capacity()), room


@pytest.mark.parametrize(
    ("nodes", "stage", "workers", "pools"),
    [
        ([(2, 0)], {}, (1, 0, 1), [(1, 0, 0)]),
        ([(16, 1)], {"actors": 4}, (1, 1, 8), [(4, 1, 0)]),
        ([(8, 1)], {"actors": 4}, (1, 1, 3), [(4, 1, 0)]),
        ([(16, 1)], {"gpus": 0.25}, (1, 0.75, 6), [(1, 1, 0), (1, 0, 0.25)]),
        ([(16, 4)], {"gpus": 0.5, "actors": [2, 8]}, (3, 1, 12), [(1, 1, 0), (2, 0, 0.5)]),
    ],
)
def test_workers_and_decoders_take_what_the_stages_leave(nodes, stage, workers, pools):
    plan, _ = planned(cluster(*nodes), stage)
    assert (plan.workers, plan.gpus_each, plan.actors) == workers
    assert [(pool.actors, pool.cpus, pool.gpus) for pool in plan.stages] == pools


def test_no_worker_takes_the_kind_of_gpu_that_a_stage_needs():
    plan, room = planned(cluster((8, 1, "L4"), (8, 1, "H100")), {"accelerator_type": "L4"})
    assert [bundle.node for bundle in place_workers(plan, [], room)] == ["1"]


def test_filling_the_cache_shares_a_gpu_with_a_stage():
    plan = fit_fill(Resources(), cluster((16, 1)).capacity(), staged({"gpus": 0.25}))
    assert (plan.encoders.actors, plan.encoders.gpus, plan.stages[1].gpus) == (1, 0.75, 0.25)


@pytest.mark.parametrize(
    ("node", "stage", "resources", "message"),
    [
        ((8, 0), {"gpus": 0.5}, {}, "1 actor of python:Model on 0.5 GPU each, but .* 0 GPUs.*set its gpus to 0"),
        ((8, 2, "A100"), {"accelerator_type": "L4"}, {}, r"on 1 L4 each, but .*\(A100\)"),
        ((8, 1), {"gpus": 1}, {}, "leave room for 0 workers"),
        ((8, 2), {"gpus": 0.5}, {"workers": 2}, "leave room for 1 worker, not 2.*gpus_per_worker"),
    ],
)
def test_what_can_never_fit_is_refused(node, stage, resources, message):
    with pytest.raises(JobError, match=message):
        planned(cluster(node), stage, **resources)


PLAN = ScalingPlan(1, 1, 1, 1)


def running(stage, *bundles):
    policy = StagePolicy(pools := pools_of(staged(stage)))
    policy.opened(pools)
    policy.actors = {(pool, str(at)): bundle for at, (pool, bundle) in enumerate(bundles)}
    return policy


def decided(policy, snapshot, seconds, waited, work, arrived=()):
    """The first decision in a minute of such steps."""
    for now in range(1, 60):
        policy.stepped(Load(1, 8, seconds, waited, {STAGE_POOLS[len(policy.pools) - 1]: work}), PLAN)
        if decision := policy.decide(snapshot, [], 1, arrived, now):
            return decision
    return None


def test_a_pool_grows_to_the_need_within_the_room_and_its_range_and_shrinks_again():
    def size(cpus, actors):
        policy = running({"actors": actors}, (0, Bundle("0", 1)))
        decision = decided(policy, cluster((cpus, 1), used=[("0", 3, 1)]), 3, 2, 3)
        return decision and decision.pools[0].actors

    assert [size(16, "auto"), size(5, "auto"), size(16, [1, 2]), size(16, 1), size(3, "auto")] == [4, 3, 2, None, None]
    policy = running({}, *[(0, Bundle("0", 1))] * 6)
    policy.pools = (replace(policy.pools[0], actors=6),)
    assert decided(policy, cluster((16, 1), used=[("0", 8, 1)]), 1, 0, 1.2).pools[0].actors == 2


def test_a_pool_that_is_not_the_cause_of_the_wait_stays():
    assert decided(running({}, (0, Bundle("0", 1))), cluster((16, 1), used=[("0", 3, 1)]), 3, 2, 0.5) is None


def test_the_autoscaler_is_asked_for_the_stages_kind_of_gpu():
    policy = running({"accelerator_type": "L4"}, (0, Bundle("0", 1)), (1, Bundle("1", 0, 1)))
    nodes, used = [(4, 1, "H100"), (4, 1, "L4")], [("0", 3, 1), ("1", 0, 1)]
    scaled = [Nodes(1, *nodes[0]), Nodes(3, *nodes[1])]
    assert decided(policy, cluster(*nodes, used=used, scaled=scaled), 3, 2, 3) is None
    assert policy.wanted == [{"GPU": 1, "accelerator_type:L4": 0.001}] * 2
    grown = cluster(*nodes, nodes[1], used=[*used, ("2", 0, 1)], scaled=scaled)
    assert decided(policy, grown, 3, 2, 3, [Bundle("2", 0, 1)]).pools[1].actors == 2


def test_after_a_lost_node_the_pool_is_rebuilt_and_workers_make_room_for_it():
    policy = running({"gpus": 1}, (0, Bundle("0", 1)), (1, Bundle("lost", 0, 1)))
    workers = [Bundle("0", 1, 1)] * 2
    snapshot = cluster((8, 2), used=[*workers, ("0", 1, 0)])
    decision = decided(policy, snapshot, 1, 0, 1)
    assert decision.at_once and decision.pools[1].actors == 1
    policy.opened(decision.pools)
    policy.actors = {(0, "reader"): Bundle("0", 1)}
    assert decided(policy, snapshot, 1, 0, 1).pools is None
    assert policy.reserving(snapshot, workers).capacity(workers).present[0].gpus == 1


def test_the_diagnosis_and_tune_name_the_stage_and_a_setting_that_the_job_takes():
    job = Job(model={"path": "m"}, data={"path": "d", "stages": [{"caption": Model}, {"caption": Model}]})
    plan = replace(PLAN, stages=pools_of(staged({}, {})))
    step = {"steps": 1, "images": 8, "micro_batches": 1, "graphed": 1, "compute": 1, "data_wait": 2, "decode": 0.2}
    timings = RankTimings.of_step(np.array([row_of(step | {STAGE_POOLS[0]: 1.5, STAGE_POOLS[1]: 3})], float))
    found = diagnose(timings, RunContext(job, plan))
    assert (found.cause, found.changes, found.gain) == ("model_stage", {"data.stages.1.actors": 4}, 2)
    assert "python:Model" in found.finding and [one.actors for one in job.replace(found.changes).data.stages] == [
        None,
        4,
    ]
    tuning = Tuning(job, 8, plan, timings, 8, 1, 1, 1000, 1000, 0)
    assert tuning.overrides[1:] == ["data.stages.0.actors=2", "data.stages.1.actors=4"]
    assert "4 actors of python:Model" in repr(tuning)
    assert Job.from_dict(job.to_dict(), ["data.stages[0].actors=2"]).data.stages[0].actors == 2
    with pytest.raises(JobError, match="no such stage"):
        job.replace({"data.stages.2.actors": 1})
