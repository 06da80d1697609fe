"""What the coordinator does when its processes die or hang, without Ray. A future stands for each call."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.schedule import Cursor
from orchestrator.stream import executions, graph
from orchestrator.stream.parts import PartKey
from orchestrator.stream.scheduler import BlockGroup, BlockGroups
from orchestrator.stream.source import Position

PLAN = ScalingPlan(1, 0, 1, 1)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.fixture
def runs(monkeypatch):
    """The call that each executor was given. It fails when the executor is killed."""
    made = []

    def start():
        made.append(call := asyncio.Future())
        return SimpleNamespace(run=SimpleNamespace(remote=lambda *_: call), call=call)

    def kill(executor):
        if not executor.call.done():
            executor.call.set_exception(ray.exceptions.RayActorError())

    monkeypatch.setattr(executions, "side_actor", lambda *_: SimpleNamespace(remote=start))
    monkeypatch.setattr(executions, "ray", SimpleNamespace(kill=kill, get=settle, exceptions=ray.exceptions))
    return made


async def with_a_part(servers=None):
    pools = executions.Executions(mock.Mock(servers=servers), None, PLAN, 100, True)
    result = pools.decode(PartKey(0, 0, 0, 0), b"part", None)
    await settle()
    return pools, result


@pytest.mark.parametrize("dropped", [False, True])
def test_killed_pools_start_again_only_for_a_part_that_a_rank_waits_for(runs, dropped):
    async def scenario():
        pools, _ = await with_a_part()
        pools.placed(0, "actor", None, False)
        assert [part.pickled for part in await pools.take(0, 0)] == [b"part"]
        if dropped:
            pools.drop_parts()
        pools.kill()
        await settle()
        assert (len(runs), pools.running) == ((1, False) if dropped else (2, True))

    asyncio.run(scenario())


def test_an_executor_that_never_starts_does_not_hold_up_the_next_pools(runs):
    async def scenario():
        pools, _ = await with_a_part()
        pools.wind_down()
        await settle()
        assert len(runs) == 2 and not pools.winding_down

    asyncio.run(scenario())


def test_pools_that_cannot_start_give_the_error_to_the_rank_and_are_not_tried_again(runs, monkeypatch):
    sleep, error = asyncio.sleep, ray.exceptions.RayTaskError("run", "no such module", ImportError())
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))

    async def scenario():
        pools, result = await with_a_part()
        while not result.done():
            runs[-1].set_exception(error)
            await settle()
        pools.kill()
        await settle()
        assert result.exception() is error and not pools.running

    asyncio.run(scenario())


def test_pools_start_though_the_nodes_cannot_be_learnt(runs, monkeypatch):
    monkeypatch.setattr(asyncio, "to_thread", mock.AsyncMock(side_effect=ray.exceptions.RpcError("timed out")))
    asyncio.run(with_a_part(servers=mock.Mock()))
    assert len(runs) == 1


def test_a_scheduler_that_hangs_before_the_first_block_is_replaced():
    async def scenario():
        scheduler, group = mock.Mock(), BlockGroup([b"specs"], None, (), None, False)
        scheduler.actor.seek.remote = mock.AsyncMock()
        scheduler.actor.next_group.remote = lambda _: asyncio.sleep(0 if scheduler.end.called else 60, group)
        groups = BlockGroups(scheduler, None, Position(Cursor(), PLAN, 0.05), mock.Mock(), mock.Mock())
        assert await groups.take(0, 0) == b"specs" and scheduler.end.called

    asyncio.run(scenario())


@pytest.mark.parametrize("dead", [False, True])
def test_the_next_ranks_get_a_new_stream_only_if_the_coordinator_has_died(monkeypatch, dead):
    calls = mock.Mock(exceptions=ray.exceptions)
    calls.get.side_effect = ray.exceptions.RayActorError() if dead else None
    monkeypatch.setattr(graph, "ray", calls)
    monkeypatch.setattr(graph, "open_stream", opened := mock.Mock())
    config = mock.Mock(filling=False, **{"listing.key": "same", "data.outage_seconds": 0})
    actors = mock.Mock(listing="same")
    graph.restart_stream(actors, config, Cursor(), PLAN)
    assert (opened.called, actors.coordinator.seek.remote.called) == (dead, not dead)
