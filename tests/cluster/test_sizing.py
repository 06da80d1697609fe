import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import JobError
from orchestrator.cluster import sizing
from orchestrator.cluster.capacity import Capacity, Nodes
from orchestrator.cluster.sizing import fit_fill, judge, shortfall
from orchestrator.job import Resources


def machine(cpus, gpus=0, can_add=()):
    return Capacity([Nodes(1, cpus, gpus)], [Nodes(1, cpus, gpus), *can_add], bool(can_add))


def fit(wanted, micro_batches, capacity):
    return sizing.fit(judge(wanted, micro_batches, capacity), capacity)


@pytest.mark.parametrize(
    ("capacity", "wanted", "expected"),
    [
        (machine(2), {}, (1, 0, 1, 1)),
        (machine(1), {}, (1, 0, 1, 0.5)),
        (machine(2), {"workers": 2}, (2, 0, 1, 0.5)),
        (machine(2), {"cpus_per_worker": 2}, (1, 0, 2, 0.5)),
        (machine(16, 1), {}, (1, 1, 8, 1)),
        (machine(16, 4), {}, (4, 1, 12, 1)),
        (machine(16, 4), {"cpus_per_worker": 1.5}, (4, 1, 6, 1)),
        (machine(16, 1), {"cpus_per_worker": (2, 4)}, (1, 1, 4, 1)),
        (machine(16, 1), {"workers": 2, "gpus_per_worker": 0.5}, (2, 0.5, 8, 1)),
        (machine(16, 1), {"gpus_per_worker": 0}, (1, 0, 1, 1)),
        (machine(16, 4), {"workers": (2, 8)}, (4, 1, 12, 1)),
        (machine(8, 1, [Nodes(4, 8, 1)]), {"workers": (1, 4)}, (1, 1, 7, 1)),
        (machine(4, 1, [Nodes(4, 8, 0)]), {"cpus_per_worker": 12}, (1, 1, 3, 1)),  # the rest is asked for
    ],
)
def test_shapes(capacity, wanted, expected):
    plan = fit(Resources(**wanted), 8, capacity)
    assert (plan.workers, plan.gpus_each, plan.actors, plan.cpus_each) == expected


@pytest.mark.parametrize(
    ("capacity", "wanted", "key"),
    [
        (machine(2), {"gpus_per_worker": 1}, "gpus_per_worker"),
        (machine(2), {"workers": 8}, "workers"),
        (machine(16, 2), {"workers": (3, 4)}, "workers"),
        (machine(2), {"cpus_per_worker": 3}, "cpus_per_worker"),
        (machine(2, 0, [Nodes(4, 8, 1)]), {"workers": 5}, "workers"),
    ],
)
def test_what_can_never_be_supplied_is_refused(capacity, wanted, key):
    with pytest.raises(JobError, match=f"resources.{key} .*the cluster can supply at most"):
        fit(Resources(**wanted), 8, capacity)


def test_a_range_is_capped_at_the_micro_batches_with_a_message():
    request = judge(Resources(workers=(1, 8)), 3, machine(32, 8))
    assert sizing.fit(request, machine(32, 8)).workers == 3 and "3 micro-batches" in request.remarks[0]


def test_on_a_cluster_scaled_to_zero_a_gpu_job_asks_for_gpus_and_waits():
    capacity = machine(16, 0, [Nodes(3, 8, 1, "L4"), Nodes(2, 8, 1, "A10G"), Nodes(9, 16, 0)])
    request = judge(Resources(workers=(2, 8), encoders={"accelerator_type": "A10G"}), 8, capacity)
    assert sizing.fit(request, capacity) is None
    assert str(request) == "2 L4 workers and 1 encoder actor on 1.0 A10G each"
    kinds = [sorted(bundle)[-1] for bundle in shortfall(request, None, capacity)]
    assert kinds == ["accelerator_type:L4"] * 3 + ["accelerator_type:A10G"]


def test_no_gpu_node_is_asked_for_to_decode_images():
    for cpu_nodes, asked in ((0, 0), (1, 4), (9, 9)):
        capacity = machine(4, 1, [Nodes(3, 64, 1), Nodes(cpu_nodes, 4, 0)])
        request = judge(Resources(workers=1, cpus_per_worker=12), 8, capacity)
        assert shortfall(request, sizing.fit(request, capacity), capacity) == [{"CPU": 1}] * asked


@given(st.integers(1, 16), st.integers(1, 8), st.integers(1, 4))
def test_whatever_is_accepted_can_all_start(cpus, workers, cpus_per_worker):
    try:
        plan = fit(Resources(workers=workers, cpus_per_worker=cpus_per_worker), 8, machine(cpus))
    except JobError:
        assert workers * cpus_per_worker > cpus
    else:
        assert plan.actors == workers * cpus_per_worker
        assert 0 < (plan.workers + plan.actors) * plan.cpus_each <= cpus


MIXED = Capacity(*[[Nodes(1, 32, 2, "H100"), Nodes(2, 8, 1, "A10G")]] * 2)


@pytest.mark.parametrize(
    ("capacity", "wanted", "workers", "pool_gpus"),
    [
        (machine(2), {"encoders": {"actors": 1}}, 1, 0),
        (machine(16, 4), {"encoders": {"actors": 2, "gpus": 0.5}}, 3, 0.5),
        (machine(16, 4), {"encoders": {"actors": 4, "gpus": 0}}, 4, 0),
        (machine(16, 1), {"encoders": {"gpus": 0.25}, "gpus_per_worker": 0.75}, 1, 0.25),
        (MIXED, {"encoders": {"actors": 2, "accelerator_type": "A10G"}}, 2, 1),
        (MIXED, {"encoders": {"accelerator_type": "A10G"}, "accelerator_type": "H100"}, 2, 1),
    ],
)
def test_workers_leave_the_encoder_pool_its_gpus(capacity, wanted, workers, pool_gpus):
    plan = fit(Resources(**wanted), 8, capacity)
    assert (plan.workers, plan.encoders.gpus) == (workers, pool_gpus)
    assert plan.accelerator_type == ("H100" if capacity is MIXED else None)


@pytest.mark.parametrize(
    ("capacity", "wanted", "message"),
    [
        (machine(2), {"encoders": {"gpus": 1}}, "resources.encoders asks for 1 encoder actor"),
        (machine(16, 1), {"encoders": {"gpus": 0.25}}, "lowering resources.gpus_per_worker"),
        (MIXED, {"encoders": {"accelerator_type": "T4"}}, r"at most 4 GPUs \(A10G, H100\)"),
        (MIXED, {"accelerator_type": "T4"}, "resources.accelerator_type is T4"),
    ],
)
def test_a_pool_that_can_never_run_is_refused(capacity, wanted, message):
    with pytest.raises(JobError, match=message):
        fit(Resources(**wanted), 8, capacity)


def test_filling_the_cache_takes_whatever_there_is():
    pools = [fit_fill(Resources(), capacity).encoders for capacity in (machine(2), machine(20), machine(16, 2))]
    assert [(pool.actors, pool.gpus) for pool in pools] == [(1, 0), (16, 0), (2, 1)]


def test_a_worker_reserves_no_cpu_where_its_kind_of_node_has_none_free():
    nodes = [Nodes(1, 0, 1, "L40S"), Nodes(1, 4, 1, "L4")]
    assert fit(Resources(accelerator_type="L40S"), 8, Capacity(nodes, nodes)).cpus_each == 0
