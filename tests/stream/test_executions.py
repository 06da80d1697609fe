"""What the coordinator's pools tell the shard directory, without Ray."""

import asyncio
from unittest import mock

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.stream import executions
from orchestrator.stream.parts import PartKey


def test_the_directory_is_told_the_pool_again_while_parts_come_since_it_may_have_been_restarted(monkeypatch):
    actors, clock = mock.Mock(), mock.Mock(return_value=100)
    actors.servers.place.remote = mock.Mock(side_effect=lambda *_: asyncio.ensure_future(asyncio.sleep(0)))
    monkeypatch.setattr(executions, "time", mock.Mock(monotonic=clock))
    monkeypatch.setattr(executions, "ClusterSnapshot", mock.Mock())
    monkeypatch.setattr(executions, "core", mock.Mock())
    monkeypatch.setattr(executions, "actors_by_node", lambda *_: {"a": 1, "b": 1})

    async def scenario():
        pools = executions.Executions(actors, None, ScalingPlan(1, 0, 2, 1), 100, True)
        await pools.place_servers()
        for block, now in enumerate((101, 111, 112)):
            clock.return_value = now
            pools.decode(PartKey(0, block, 0, 0), b"", "a")
        pools.close()

    asyncio.run(scenario())
    assert [call.args[0] for call in actors.servers.place.remote.call_args_list] == [{"a": 1, "b": 1}] * 2
