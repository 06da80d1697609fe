"""Windows' micro-batches to steps."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.schedule import windows
from orchestrator.schedule.buckets import BucketKey
from orchestrator.schedule.draws import Batcher, BatchSpec, Candidate
from orchestrator.schedule.epochs import Epochs, Index, Opened, Span, is_error, without_skipped
from orchestrator.schedule.settings import Settings
from orchestrator.schedule.state import DataState, Member, Window
from orchestrator.schedule.windows import Visit
from orchestrator.sources.base import FILTERED, Sample, Shard
from orchestrator.sources.captions import recoded_files
from orchestrator.sources.changes import Earlier
from orchestrator.sources.pairs import COUNTED


class Coming(NamedTuple):
    """A window after the one in use."""

    epoch: int
    number: int
    shards: Sequence[Shard]
    batches_of: Callable[[Sequence[Sequence[Sample]]], Sequence[BatchSpec]]
    """Its micro-batches, from its shards' samples."""


Prefetch = Callable[[Iterator[Coming]], None]
"""Is offered the windows up to the end of the next epoch, once in each window, and takes as many as it needs."""


class Cursor(NamedTuple):
    """A place in the schedule: the steps done, and the next micro-batch. All count from 0."""

    step: int = 0
    epoch: int = 0
    window: int = 0
    batch: int = 0


class Skip(NamedTuple):
    id: str
    reason: str
    samples: int = 1
    """More for a shard, or the rest of one."""


@dataclass
class Findings:
    """What the schedule learnt of the data on its way to a step."""

    indexed: int = 0
    """Samples in the windows that it opened."""
    skipped: list[Skip] = field(default_factory=list)
    """Those of them that cannot be used."""
    filtered: int = 0
    """Those that the user's filters left out."""
    recoded: dict[str, str] = field(default_factory=dict)
    """In the first epoch, their caption files that were not UTF-8, with a caption as it was read."""
    remarks: dict[str, str] = field(default_factory=dict)
    """`Sample.remarks`, each with an example."""
    missed: list[tuple[int, Visit]] = field(default_factory=list)
    """Where the skipped ones lie, each with its epoch."""
    windows: list[Window] = field(default_factory=list)
    holdout: Sequence[Member] | None = None
    counted: Counter[str] = field(default_factory=Counter)
    """In the first epoch, the remarks of `pairs.COUNTED`."""

    def __add__(self, later: "Findings") -> "Findings":
        return Findings(
            self.indexed + later.indexed,
            self.skipped + later.skipped,
            self.filtered + later.filtered,
            self.recoded | later.recoded,
            later.remarks | self.remarks,
            self.missed + later.missed,
            self.windows + later.windows,
            later.holdout if self.holdout is None else self.holdout,
            self.counted + later.counted,
        )


@dataclass(frozen=True)
class Step:
    number: int
    """From 1."""
    epoch: int
    """Of its first micro-batch, from 1."""
    progress: float
    """The fraction of the run that lies before it."""
    after: Cursor
    last: bool
    micro_batches: Sequence[BatchSpec]
    findings: Findings = field(default_factory=Findings)
    in_first_epoch: int = 0
    """How many of its micro-batches are."""
    buckets: Sequence[tuple[BucketKey, int]] = ()
    """Each micro-batch's bucket and samples."""
    windows: Sequence[tuple[int, int]] = ()
    """Each micro-batch's epoch and window."""
    positions: Sequence[int] = ()
    """Each micro-batch's place in its window."""
    passes: Sequence[tuple[int, int]] = ()
    """Where they were dealt by cost, each one's rank, and how many micro-batches its forward pass has."""

    @property
    def skipped(self) -> Sequence[Skip]:
        return self.findings.skipped

    @property
    def recoded(self) -> Mapping[str, str]:
        return self.findings.recoded


class _Placed(NamedTuple):
    batch: BatchSpec
    window: tuple[int, int]
    position: int
    epochs_done: float
    after: Cursor
    findings: Findings | None


class Schedule:
    def __init__(
        self,
        settings: Settings,
        shards: Sequence[Shard],
        index: Index,
        prefetch: Prefetch = lambda *_: None,
        state: DataState = DataState(),  # noqa: B008
        earlier: Earlier | None = None,
        held_out: Sequence[Shard] = (),
    ) -> None:
        """`held_out` are the shards of `validation.data`, which no epoch knows of."""
        self._index, self._held_out = index, held_out
        self.settings, self._prefetch, self._state = settings, prefetch, state
        self.epochs = Epochs(settings, shards, index, state, earlier)

    @property
    def holdout(self) -> list[BatchSpec]:
        if not self._held_out:
            return self.epochs.holdout
        settings, shards, batches = self.settings, self._held_out, []
        # A window at a time, or the shard servers would have to keep all of its sequential shards.
        for numbers in windows.cut(shards, range(len(shards)), settings.window_samples, settings.window_bytes):
            window = [shards[number] for number in numbers]
            found = [(one, shard) for shard, own in zip(window, self._index(window), strict=True) for one in own]
            usable = [Candidate.of(one, shard, settings) for one, shard in found if not one.skipped]
            batches += Batcher(settings).centred(usable)
        if not batches:
            raise JobError("The filters of data.stages leave no sample of validation.data. Give another set.")
        return batches

    def steps(self, cursor: Cursor = Cursor()) -> Iterator[Step]:  # noqa: B008
        """The steps after `cursor`. They run on across windows and epochs."""
        settings = self.settings
        if settings.steps is not None and cursor.step >= settings.steps:
            return
        unreported: list[Findings] = []  # of windows that end the run and have nothing usable
        placed = self._place_batches(cursor, unreported)
        groups = iter(lambda: list(itertools.islice(placed, settings.micro_batches)), [])
        steps = (self._step(number, group) for number, group in enumerate(groups, start=cursor.step + 1))
        if settings.steps is not None:
            yield from itertools.islice(steps, settings.steps - cursor.step)
            return
        # With epochs, only the absence of another step shows which is the last.
        epochs = settings.epochs or 0
        for step, following in itertools.pairwise(itertools.chain(steps, [None])):
            assert step is not None
            end = Cursor(step.number, epochs)
            yield step if following else replace(step, after=end, last=True, findings=step.findings + unreported.pop())
        if unreported and unreported[0].skipped:  # all that was left is lost, and only a step can tell of that
            yield Step(cursor.step + 1, epochs, 1, Cursor(cursor.step + 1, epochs), True, [], unreported[0])

    def _place_batches(self, cursor: Cursor, unreported: list[Findings]) -> Iterator[_Placed]:
        _, epoch, first_window, first_batch = cursor
        epochs, state = self.settings.epochs, self._state
        findings: Findings | None = Findings(holdout=self.epochs.held_out)
        current, starting = self.epochs.spans(epoch), True
        while epochs is None or epoch < epochs:
            following = self.epochs.spans(epoch + 1)
            empty = (first_window, first_batch) == (0, 0) and not (state.replacements and epoch == state.epoch)
            for number in range(first_window, len(current)):
                visits, start, length, total = current[number]
                opened = self.epochs.open(epoch, number, visits, under_way=first_batch > 0)
                findings = (findings or Findings()) + self._findings(opened, first_batch, current)
                batches = opened.batches
                end = Cursor(0, epoch, number + 1) if number + 1 < len(current) else Cursor(0, epoch + 1)
                usable, losses = _without_losses(opened, first_batch)
                # Not at a run's very start, where reading ahead would delay the first step.
                positions, reads_ahead = list(usable), max(0, len(batches) // 8 - first_batch) if starting else 0
                for order, position in enumerate(positions):
                    if order == reads_ahead:
                        self._prefetch(self._coming(epoch, number, current, following))
                    after = end if position == positions[-1] else Cursor(0, epoch, number, position + 1)
                    done = epoch + (start + length * position / len(batches)) / total
                    if position in losses:
                        findings = (findings or Findings()) + losses.pop(position)
                    yield _Placed(usable[position], (epoch, number), position, done, after, findings)
                    findings, empty, starting = None, False, False
                first_batch = 0
                if losses:  # nothing of the window was left
                    findings = sum(losses.values(), findings or Findings())
                # Do not search a huge broken set to its end.
                if findings and len(findings.skipped) > 2 * self.settings.window_samples + 1000:
                    raise _nothing_usable(findings)
            if empty:
                raise _nothing_usable(findings or Findings())
            epoch, first_window, current = epoch + 1, 0, following
        unreported.append(findings or Findings())

    def _coming(self, now: int, in_use: int, current: Sequence[Span], following: Sequence[Span]) -> Iterator[Coming]:
        for epoch, first, spans in (now, in_use + 1, current), (now + 1, 0, following):
            for number in range(first, len(spans)) if epoch != self.settings.epochs else ():
                visits = spans[number].visits
                shards = self.epochs.shards_of(epoch, visits)
                yield Coming(epoch, number, shards, partial(self.epochs.open_ahead, epoch, number, visits))

    def _findings(self, opened: Opened, first_batch: int, spans: Sequence[Span]) -> Findings:
        epoch = opened.window.epoch
        found = [one for one in opened.found if (sample := one.sample).skipped or sample.recoded or sample.remarks]
        findings = Findings(windows=[opened.window])
        findings.recoded = {} if epoch else recoded_files(one.sample for one in found)
        findings.remarks = {
            remark: f"{example} in {one.shard.name}" for one in found for remark, example in one.sample.remarks
        }
        if first_batch:  # it was counted when it was opened
            return findings
        if not epoch and (remarks := {(one.number, *remark) for one in found for remark in one.sample.remarks}):
            repeated = {visit.shard for span in spans[: opened.window.number] for visit in span.visits}
            findings.counted.update(COUNTED[key] for at, key, _ in remarks if key in COUNTED and at not in repeated)
        findings.indexed = len(opened.found) + sum(one.sample.stands_for - 1 for one in found)
        for number, position, sample, _ in found:
            if sample.skipped == FILTERED:
                findings.filtered += 1
            elif sample.skipped:
                findings.skipped.append(Skip(sample.id, sample.skipped, sample.stands_for))
                visit = Visit(number, start=position) if sample.is_rest else Visit(number, ids=[sample.id])
                findings.missed.append((epoch, visit))
        return findings

    def _step(self, number: int, group: Sequence[_Placed]) -> Step:
        settings = self.settings
        return Step(
            number,
            group[0].window[0] + 1,
            (number - 1) / settings.steps if settings.steps else group[0].epochs_done / (settings.epochs or 1),
            group[-1].after._replace(step=number),
            number == settings.steps,
            [placed.batch for placed in group],
            sum((placed.findings for placed in group if placed.findings), Findings()),
            sum(placed.window[0] == 0 for placed in group),
            [(placed.batch.bucket, len(placed.batch.draws)) for placed in group],
            [placed.window for placed in group],
            [placed.position for placed in group],
        )


def _without_losses(opened: Opened, first_batch: int) -> tuple[dict[int, BatchSpec], dict[int, Findings]]:
    """By position, the micro-batches from `first_batch` on, and the members that were lost since the window was opened.

    Each loss is told with the first micro-batch that leaves it behind.
    """
    batches = dict(itertools.islice(enumerate(opened.batches), first_batch, None))
    if not first_batch:
        return batches, {}
    usable = {at: rest for at, batch in batches.items() if (rest := without_skipped(batch)).draws}
    positions, losses = list(usable) or [first_batch], defaultdict[int, Findings](Findings)
    shard_of = {one.id: one.shard for one in opened.window.members}
    for at, batch in batches.items():
        for sample in filter(is_error, (draw.sample for draw in batch.draws)):
            findings = losses[positions[min(bisect.bisect_left(positions, at), len(positions) - 1)]]
            findings.skipped.append(Skip(sample.id, sample.skipped or ""))
            findings.missed.append((opened.window.epoch, Visit(shard_of[sample.id], ids=[sample.id])))
    return usable, losses


def _nothing_usable(findings: Findings) -> JobError:
    if findings.filtered:
        return JobError("The filters of data.stages leave no sample to train on. Loosen them.")
    examples = (
        "; ".join(f"{skip.id}: {skip.reason}" for skip in findings.skipped[:3])
        or "its shards hold no images, or data.filter keeps none"
    )
    return JobError(f"No sample in the data can be used ({examples}). 'orchestrator inspect' lists every reason.")
