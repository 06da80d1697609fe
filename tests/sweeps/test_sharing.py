"""How trials divide a cluster."""

from types import SimpleNamespace

import pytest

from orchestrator import Job
from orchestrator.api.sweeps.sharing import divide
from orchestrator.cluster.capacity import Capacity, Nodes

EIGHT, HEAD = [Nodes(2, 32, 4)], Nodes(1, 4, 0)


@pytest.mark.parametrize(
    ("present", "possible", "trials", "changes", "expected"),
    [
        (EIGHT, None, 12, {}, (8, 1, (1, 7))),
        (EIGHT, None, 2, {}, (2, (1, 4), (0.25, 7))),
        (EIGHT, None, 12, {"resources.workers": 2, "resources.cpus_per_worker": 3}, (4, 2, 3)),
        (EIGHT, None, 12, {"resources.workers": [2, 8]}, (4, 2, (0.5, 7))),
        (EIGHT, None, 12, {"resources.gpus_per_worker": 0.5}, (12, 1, (1, 4))),
        (EIGHT, None, 4, {"train.shard": True}, (1, "auto", "auto")),
        (EIGHT, None, 4, {"resources.encoders.gpus": 1}, (1, "auto", "auto")),
        ([HEAD], [HEAD, Nodes(3, 8, 1)], 4, {}, (3, 1, "auto")),
        ([Nodes(1, 16, 0)], None, 4, {}, (1, "auto", "auto")),
        ([Nodes(3, 4, 0)], None, 4, {}, (3, 1, (1, 3))),
    ],
)
def test_each_trial_gets_its_share(present, possible, trials, changes, expected):
    job = Job(model={"path": "model"}, data={"path": "photos"}, train={"micro_batch_size": 1}).replace(changes)
    config = SimpleNamespace(job=job, stream=SimpleNamespace(stages=None))
    capacity = Capacity(present, possible or present, scales=bool(possible))
    shares = divide([config] * trials, [job] * trials, capacity, None)
    assert {(shares.at_once, one.resources.workers, one.resources.cpus_per_worker) for one in shares.jobs} == {expected}
