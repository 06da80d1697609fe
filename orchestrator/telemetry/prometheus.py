"""A run's numbers on Ray's Prometheus endpoint, where each name begins with `ray_orchestrator_`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge

from orchestrator.periodic import every
from orchestrator.runfolder import RunFolder
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.summary import RunStats

State = Callable[[], tuple[RunStats, int, tuple[int, int]]]
"""Returns rank 0's latest report, the number of workers, and those of decoding and of encoding actors."""

_SECONDS_BETWEEN_UPDATES = 1
# A count of the whole run is a gauge, since it begins at a checkpoint's value and can go back to it.
GAUGES = {
    "running": "1 until the run ends, then 0.",
    "step": "The latest step.",
    "progress_ratio": "The share of the run that is done.",
    "last_step_timestamp_seconds": "When the latest step ended.",
    "loss": "The latest step's loss.",
    "validation_loss": "The latest held-out loss.",
    "learning_rate": "The learning rate.",
    "samples_per_second": "The present workers' mean speed, without validation and checkpoints.",
    "workers": "Training workers.",
    "decoder_actors": "Actors in the decoding pool.",
    "encoder_actors": "Actors in the encoding pool.",
    "skipped_samples": "Samples that could not be used, over the whole run.",
    "restarts": "Restarts of the workers, over the whole run.",
}
COUNTERS = {
    "samples": "Samples trained since the command began.",
    "step_seconds": "Time in steps since the command began.",
    "data_wait_seconds": "The part of the time in steps that was lost waiting for data.",
}


def run_label(folder: RunFolder) -> str:
    """The output, without credentials. It is quoted as in a URL, since Ray takes only ASCII."""
    return quote(str(folder), safe="/:?=&", errors="surrogateescape")


class RunMetrics:
    """Made in the driver, which outlives every group of workers."""

    def __init__(self, folder: RunFolder, state: State) -> None:
        self._state, self._labels = state, {"run": run_label(folder)}
        self._gauges = {name: Gauge(f"orchestrator_{name}", text, ("run",)) for name, text in GAUGES.items()}
        self._counters = {name: Counter(f"orchestrator_{name}", text, ("run",)) for name, text in COUNTERS.items()}
        self._values: dict[str, float | None] = dict.fromkeys(GAUGES)

    @contextmanager
    def published(self) -> Iterator[None]:
        """Ray drops a gauge that is not set again, so a thread does that, also while no step comes."""
        try:
            with every(_SECONDS_BETWEEN_UPDATES, lambda: self._publish(running=True), "metrics"):
                yield
        finally:
            self._publish(running=False)

    def step(self, progress: Progress) -> None:
        done = 1.0 if progress.last else progress.done
        self._note(loss=progress.loss, progress_ratio=done, last_step_timestamp_seconds=time.time())
        amounts = {"samples": progress.samples, "step_seconds": progress.seconds, "data_wait_seconds": progress.waited}
        for name, amount in amounts.items():
            if amount > 0:  # Ray refuses to add nothing
                self._counters[name].inc(amount, self._labels)

    def _publish(self, running: bool) -> None:
        stats, workers, (decoders, encoders) = self._state()
        self._note(running=running, step=stats.steps, samples_per_second=running * stats.samples_per_second)
        self._note(workers=running * workers, decoder_actors=running * decoders, encoder_actors=running * encoders)
        self._note(learning_rate=stats.learning_rate, validation_loss=stats.validation_loss)
        self._note(skipped_samples=stats.counts.get("skipped", 0), restarts=stats.counts.get("restarts", 0))
        for name, gauge in self._gauges.items():
            gauge.set(self._values[name], self._labels)

    def _note(self, **values: float | None) -> None:
        """What is not known now, as just after a restart, keeps its value."""
        self._values.update({name: float(value) for name, value in values.items() if value is not None})
