"""A test for each use of Ray Data's internals, named after it. tests/stream runs them together."""

import inspect
import os
from unittest import mock

import ray
from ray.data._internal.execution import streaming_executor
from ray.data._internal.execution.operators import map_operator, task_pool_map_operator
from ray.data._internal.iterator.stream_split_iterator import StreamSplitDataIterator
from ray.data.block import BlockMetadata

from orchestrator.ray_compat import data


def test_leave_scaling_to_us(monkeypatch):
    source = inspect.getsource(streaming_executor.StreamingExecutor)
    assert "self._cluster_autoscaler = create_cluster_autoscaler(" in source
    monkeypatch.setattr(streaming_executor, "create_cluster_autoscaler", None)  # and it is restored afterwards
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"object_store_memory": 100})
    data.leave_scaling_to_us()
    autoscaler = streaming_executor.create_cluster_autoscaler("topology", execution_id="any")
    assert autoscaler.get_total_resources().object_store_memory == 100
    for call in source.split("self._cluster_autoscaler.")[1:]:
        getattr(autoscaler, call.partition("(")[0])()


def test_keep_no_block_stats(monkeypatch):
    def kept():
        operator = mock.Mock(_output_blocks_stats=[])
        operator._output_queue.get_next.return_value.metadata = [BlockMetadata(1, 8, None, None)]
        map_operator.MapOperator._get_next_inner(operator)
        return operator._output_blocks_stats

    monkeypatch.setattr(map_operator, "to_stats", map_operator.to_stats)  # and it is restored afterwards
    assert len(kept()) == 1
    data.keep_no_block_stats()
    assert kept() == []


def test_leave_backpressure_to_us():
    context = ray.data.DataContext()
    before = dict(vars(context))
    data.leave_backpressure_to_us(context)
    (changed,) = [name for name, value in vars(context).items() if value is not before[name]]
    assert f"data_context.{changed} is not None" in inspect.getsource(task_pool_map_operator)


def test_start_shared_actors():
    """They are all that Ray Data starts with no end, but for the autoscaler's, which a stream does without."""
    starters = [name for name in vars(data) if name.startswith("get_or_create_")]
    assert all('"detached"' in inspect.getsource(inspect.getmodule(getattr(data, name))) for name in starters)
    mocks = {name: mock.create_autospec(getattr(data, name)) for name in starters}
    with mock.patch.multiple(data, **mocks), mock.patch.object(data, "usage_stats_enabled", autospec=True):
        data.start_shared_actors()
    assert [one.call_count for one in mocks.values()] == [1, 1, 1]


def test_actor_of():
    iterator = StreamSplitDataIterator(coord_actor=mock.sentinel.actor, output_split_idx=0, world_size=1)
    assert data.actor_of(iterator) is mock.sentinel.actor


def test_silence(monkeypatch):
    @ray.remote
    class Executor:
        pass

    actor = mock.Mock(spec=["__ray_call__"])
    actor.__ray_call__ = mock.Mock(remote=object.__new__(Executor.__ray_metadata__.modified_class).__ray_call__)
    monkeypatch.setattr(ray, "get", lambda result: result)
    with mock.patch.object(os, "dup2") as redirect:
        data.silence(actor)
    assert [call.args[1] for call in redirect.call_args_list] == [1, 2]
