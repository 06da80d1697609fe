"""Training in this process, without Ray."""

from contextlib import nullcontext

from orchestrator import Run
from orchestrator.driver import prepare


class Listener:
    """Stands where the launching command does. It asks for a stop once `stop_after` steps were reported."""

    activity = None

    def __init__(self, stop_after=None):
        self.events, self.notes, self.stop_after = [], [], stop_after

    def send(self, kind, content):
        self.events.append((kind, content))

    def of(self, wanted):
        return [content for kind, content in self.events if kind == wanted]

    @property
    def stop_requested(self):
        return self.stop_after is not None and any(one.step >= self.stop_after for one in self.of("step"))


def train_here(job, listener=None, world=None):
    """What `orchestrator.train` does, with the stream and one rank in this process."""
    import torch

    from orchestrator.cache.client import Cache
    from orchestrator.cache.manager import CacheManager
    from orchestrator.cluster.sizing import ScalingPlan
    from orchestrator.loading.local import local_stream
    from orchestrator.models.catalog import quiet_libraries
    from orchestrator.telemetry.diagnosis import RunContext
    from orchestrator.telemetry.summary import RunTimings, summarise
    from orchestrator.training.distributed.context import DistributedContext
    from orchestrator.training.worker import work

    quiet_libraries()
    listener, world = listener or Listener(), world or DistributedContext(torch.device("cpu"))
    folder = prepare.output_of(job, fresh=False)
    config = prepare.prepare(job, folder, lambda text: listener.send("say", text))
    config = prepare.with_encoding(config, world.device.type == "cuda", listener.notes.append)
    stream_config = config.stream_config
    cache = stream_config.cache and Cache(
        stream_config.cache, CacheManager(stream_config.cache, lambda text: listener.send("say", text))
    )
    world.gather("read")  # with several ranks, each in a process of its own, none writes before all have read
    with folder.claimed() if world.rank == 0 else nullcontext():
        if world.rank == 0:
            prepare.begin(config)
        try:
            work(
                config,
                local_stream(stream_config, config.cursor, world.rank, world.size, cache),
                cache,
                world,
                listener,
            )
        finally:
            run_timings, setting = (
                RunTimings(),
                RunContext(config.job, ScalingPlan(world.size, world.device.type == "cuda", 1, 1)),
            )
            for timings in listener.of("usage"):
                run_timings.add(*timings)
            for run_stats in listener.of("tally")[-1:]:
                folder.write_summary(summarise(run_stats, run_timings, setting, run_timings.whole.wall))
    world.gather("written")
    for error in listener.of("fault"):
        raise error
    return Run(folder.location.uri)
