"""What became of the listed samples: the skipped ones, and the state of the data that checkpoints hold."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.runfolder.journal import read_lines
from orchestrator.schedule import Skip, Step
from orchestrator.schedule.state import FILE, Window
from orchestrator.schedule.windows import Visit
from orchestrator.telemetry.completeness import is_over_limit, lost_share
from orchestrator.training.callbacks.journals import Journals
from orchestrator.training.config import WorkerConfig
from orchestrator.training.distributed.step_stats import StepStats

_SKIPS_SHOWN = 10
_MOST_MISSED = 100_000  # every checkpoint holds them. Further ones wait for the next epoch


class SampleLedger:
    """Every rank keeps one, so that any could write a checkpoint. It adds to `counts`."""

    def __init__(self, config: WorkerConfig, counts: Counter[str], journals: Journals, quiet: bool) -> None:
        self._journals, self._quiet = journals, quiet
        self._config, self._counts, self._state = config, counts, config.stream.state
        self._missed, self._latest, self._step = list(self._state.missed), "", config.cursor.step
        self._serious = [note for info in config.stream.listing.datasets for note in info.serious]
        self._shards: tuple[Window | None, dict[str, int]] = None, {}
        self.skipped: dict[str, str] = {}
        self._named, self._shown = Counter[str](), 0
        for line in filter(journals.is_kept, read_lines(config.folder.skipped, quiet) if config.checkpoint else ()):
            self._add(Skip(line["id"], line["reason"], line.get("samples", 1)))

    def writers(self) -> dict[str, Callable[[Path], None]]:
        """For a checkpoint of the latest step."""
        state = replace(self._state, missed=list(self._missed))

        def write(path: Path) -> None:
            path.write_bytes(state.to_bytes())

        return {FILE: write}

    def note(self, stats: StepStats, step: Step | None) -> None:
        """Without a step, the stats are the holdout's."""
        if step:
            self._step = step.number
            self._follow(step, stats)
            for remark, example in step.findings.remarks.items():
                if not any(remark in said for said in (*self._serious, *self._state.warnings)):
                    warning = f"The data has {remark}, such as {example}."
                    if not self._quiet:
                        log.warning(warning)
                    # A later launch may not come to that shard again.
                    self._state = replace(self._state, warnings=[*self._state.warnings, warning])
        for skip in [*(step.skipped if step else ()), *(skip for _, skip in stats.skipped)]:
            self._latest = f"{skip.id}: {skip.reason}"
            if skip.id in self.skipped:
                continue
            self._add(skip)
            number = step.number if step else self._step + 1
            line = {"id": skip.id, "reason": skip.reason, "step": number}
            self._journals.add("skipped", line | ({"samples": skip.samples} if skip.samples > 1 else {}), number)
            if self._quiet:
                continue
            self._shown += 1
            if self._shown <= _SKIPS_SHOWN:
                log.info(f"Skipped {self._latest}" + (f" ({skip.samples:,} samples)" if skip.samples > 1 else ""))
            elif self._shown == _SKIPS_SHOWN + 1:
                log.info(f"More samples are skipped; {self._config.folder.skipped} names them all.")

    def too_many_skips(self) -> JobError | None:
        job, file = self._config.job, self._config.folder.skipped
        if not is_over_limit(self._counts, job.data.max_skipped):
            return None
        latest = self._latest or ": ".join(next(reversed(self.skipped.items()), ["before the checkpoint"]))
        remedy = "Mend them or raise the limit, then run the same command."
        if self._step >= (job.train.steps or math.inf):
            remedy = "No step is left, so mend them and raise train.steps, or raise the limit to accept the model."
        return JobError(
            f"{lost_share(self._counts):.0%} of the samples so far could not be used ({latest}), which is over "
            f"data.max_skipped ({job.data.max_skipped:g}). {file} names them. {remedy}"
        )

    def verdict(self) -> JobError | None:
        """Why a run that has come to its last step is not finished."""
        if not self._counts["samples"]:
            first = ": ".join(next(iter(self.skipped.items()), ("every draw", "a filter left it out")))
            return JobError(f"No sample could be used ({first}). {self._config.folder.skipped} lists every reason.")
        return self.too_many_skips()

    def _add(self, skip: Skip) -> None:
        self.skipped[skip.id] = skip.reason
        self._named.update(skipped=skip.samples, lost_shards=skip.samples > 1)
        for name, number in self._named.items():  # a damaged file names fewer than the checkpoint counted
            self._counts[name] = max(self._counts[name], number)

    def _follow(self, step: Step, stats: StepStats) -> None:
        findings, state = step.findings, self._state
        opened = {window[:2]: window for window in filter(None, (state.window, *findings.windows))}
        if findings.holdout is not None:
            state = replace(state, holdout=findings.holdout)
        if findings.windows:
            state = replace(state, window=findings.windows[-1])
            if (epoch := findings.windows[-1].epoch) != state.epoch:
                state, self._missed = replace(state, epoch=epoch, epoch_listing=state.listing, replacements=()), []
        self._state = state
        self._miss(visit for epoch, visit in findings.missed if epoch == state.epoch)
        for position, skip in stats.skipped:
            if (window := opened[step.windows[position]]).epoch == state.epoch:
                if self._shards[0] is not window:
                    self._shards = window, {one.id: one.shard for one in window.members}
                self._miss([Visit(self._shards[1][skip.id], ids=[skip.id])])

    def _miss(self, visits: Iterable[Visit]) -> None:
        self._missed += [visit for visit in visits if visit.ids is None or len(self._missed) < _MOST_MISSED]
