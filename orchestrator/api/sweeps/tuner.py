"""Running trials on Ray Tune.

A trial's actor takes no CPU, and starts the run's driver as a process beside the sweep's. So the run is the one that
`train` would make there, with its own workers, pools and recovery. It ends with the sweep.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestrator.api.launched import Context, Launched
from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import this_node
from orchestrator.cluster.connection import environment
from orchestrator.errors import JobError
from orchestrator.lazy import ray
from orchestrator.ray_compat import core

_POLL_SECONDS = 0.5


class News(NamedTuple):
    """Of a trial, since its last."""

    messages: list[str]
    measured: list[tuple[int, dict[str, float]]]
    step: int | None = None
    line: str = ""
    outcome: str | None = None
    """Once it has ended: its status, or `failed`."""
    error: str | None = None
    is_job_error: bool = False


class _Orders:
    """Each trial's request, and how many Ctrl-Cs it has been given."""

    def __init__(self, requests: Mapping[str, Sequence[bytes]]) -> None:
        self._requests, self._levels = requests, dict[str, int]()

    def request(self, name: str) -> bytes:
        return b"".join(self._requests[name])

    def set_stop_levels(self, levels: Mapping[str, int]) -> None:
        self._levels = dict(levels)

    def stop_level(self, name: str) -> int:
        return self._levels.get(name, 0)


def follow(request: bytes, context: Context, stop_level: Callable[[], int]) -> Iterator[News]:
    """Start a trial, unless it is stopped already."""
    if stop_level():
        return
    run, sent, told, has_ended = Launched(request, context), 0, 0, False
    while not has_ended:
        has_ended = run.ended.wait(_POLL_SECONDS)
        if (level := stop_level()) > sent:
            run.interrupt(level - sent)
            sent = level
        messages, measured = run.messages[told:], [run.measured.popleft() for _ in range(len(run.measured))]
        news, told = News(messages, measured, run.progress and run.progress.step, run.line), told + len(messages)
        if has_ended and isinstance(error := run.outcome, Exception):
            yield news._replace(outcome="failed", error=str(error), is_job_error=isinstance(error, JobError))
        else:
            yield news._replace(outcome=str(run.outcome)) if has_ended else news


def run_trials(
    requests: Mapping[str, Sequence[bytes]],
    at_once: int,
    on_news: Callable[[str, News], None],
    stop_levels: Callable[[], Mapping[str, int]],
) -> None:
    """In the order given, until each has ended. A request comes in pieces, so that trials can share a large one."""
    context = Context.of_this_process()
    with _tune() as (tune, scratch):
        orders = side_actor(_Orders, this_node()).remote(requests)

        def trial(config: Mapping[str, str]) -> None:
            request = ray.get(orders.request.remote(name := config["name"]))
            for news in follow(request, context, lambda: int(ray.get(orders.stop_level.remote(name)))):
                ray.tune.report({"news": tuple(news)})

        class Listener(tune.Callback):  # type: ignore[name-defined]
            sent: Mapping[str, int] = {}

            def __reduce__(self) -> tuple[type, tuple[()]]:
                return tune.Callback, ()  # for Tune's notes, which are never read

            def on_step_begin(self, **_: object) -> None:
                if (levels := stop_levels()) != self.sent:
                    self.sent = levels
                    orders.set_stop_levels.remote(levels)

            def on_trial_result(self, trial: Any, result: Mapping[str, Any], **_: object) -> None:
                on_news(trial.config["name"], News(*result["news"]))

            def on_trial_error(self, trial: Any, **_: object) -> None:
                cause = str(trial.get_error()).strip().splitlines()[-1:]
                on_news(
                    trial.config["name"], News([], [], outcome="failed", error=" ".join(["Its actor ended.", *cause]))
                )

        try:
            tune.Tuner(
                tune.with_resources(trial, tune.PlacementGroupFactory([{core.resource_of_this_node(): 0.001}])),
                param_space={"name": tune.grid_search(list(requests))},
                tune_config=tune.TuneConfig(max_concurrent_trials=at_once, reuse_actors=True),
                run_config=tune.RunConfig(name="sweep", storage_path=scratch, verbose=0, callbacks=[Listener()]),
            ).fit()
        finally:
            ray.kill(orders)


@contextmanager
def _tune() -> Iterator[tuple[Any, str]]:
    """With a folder for its own notes, which hold pickles. The sweep's folder has all that matters."""
    with environment(core.TUNE_ENVIRONMENT), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        from ray import tune

        logger = logging.getLogger("ray.tune")  # it would warn on the terminal that it has no logs of the trials
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield tune, scratch
        finally:
            logger.setLevel(level)
