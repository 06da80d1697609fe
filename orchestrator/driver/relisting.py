"""Carrying a run on from a checkpoint, with its data as it is now."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from orchestrator.errors import JobError, Outage, RunError
from orchestrator.job import Job
from orchestrator.logs import log
from orchestrator.runfolder import Checkpoint, RunFolder
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.listings import Listings
from orchestrator.schedule import Cursor, Settings, windows
from orchestrator.schedule import state as data_state
from orchestrator.schedule.epochs import Epochs
from orchestrator.schedule.state import DataState, Relisting, Replacement
from orchestrator.schedule.windows import Visit
from orchestrator.sources import hub
from orchestrator.sources.changes import Changes, Comparison, Earlier
from orchestrator.sources.listing import Listing, NoData, list_data
from orchestrator.telemetry.completeness import is_over_limit
from orchestrator.text import count, redact

MANY_FILES = 1_000_000
"""From here on, `data.relist=auto` keeps the stored listing."""


def read_state(folder: RunFolder, checkpoint: Checkpoint) -> DataState:
    if data_state.FILE in checkpoint.files:
        return DataState.from_bytes((folder.checkpoints.location(checkpoint.cursor.step) / data_state.FILE).read())
    # If no sample failed in decoding, the skipped ones are just those that the windows left out.
    skipped = () if checkpoint.counts.get("unreadable") else read_lines(folder.skipped)
    _, epoch, *within = checkpoint.cursor
    begun, key = epoch if any(within) else epoch - 1, checkpoint.listing
    return DataState(key, begun, key, unusable=frozenset(line.get("id", "") for line in skipped))


def is_listed_again(job: Job, listing: Listing) -> bool:
    if job.data.relist != "auto":
        return job.data.relist
    on_hub = any(hub.is_name(one.path) for one in job.data.sets)  # its commit is pinned
    return not on_hub and listing.files < MANY_FILES


class Resumption:
    """The listing, the state and the checkpoint that a launch starts from. It writes nothing."""

    def __init__(self, job: Job, multiple: int, folder: RunFolder, checkpoint: Checkpoint, relist: bool) -> None:
        """Without `relist`, the data is listed only if the stored listing is lost."""
        self._job, self._multiple, self._folder = job, multiple, folder
        self._before = Job.from_dict(checkpoint.settings)
        self.checkpoint, self.state = checkpoint, read_state(folder, checkpoint)
        self.changes: Changes | None = None
        """None if the data was not listed."""
        self.earlier: Earlier | None = None
        self.warnings: list[str] = []
        """Of what this launch takes up."""

        listings, step = Listings(folder.listing), checkpoint.cursor.step
        previous = stored = listings.read(self.state.listing)
        is_kept = stored and not (relist and (self._has_moved or is_listed_again(job, stored)))
        self.listing = listing = stored if stored and is_kept else self._list(stored)
        if previous is None and self.state.listing in (listing.key, listing.fingerprint):
            log.info(f"The run's listing in {folder} was missing or damaged. The same one has been made again.")
            previous = listing
        is_one = self.state.epoch_listing == self.state.listing
        begun_with = previous if is_one else listings.read(self.state.epoch_listing)
        self.state = replace(self.state, listing=listing.key, epoch_listing=(begun_with or listing).key)
        comparison = Comparison(job.data, previous, listing) if previous and listing is not stored else None
        if previous and comparison:
            self._compare(previous, comparison)
        elif previous is None and self.state.holdout:  # the samples stay out of training, but their shards are unknown
            self.state = replace(self.state, holdout=[one._replace(shard=-1) for one in self.state.holdout])
            self.warnings.append(f"After step {step} the holdout's loss is not measured, as the listing was lost.")
        if begun_with is None:
            self._begin_epoch_again(step)
        elif begun_with.key != listing.key:
            self.earlier = ((is_one and comparison) or Comparison(job.data, begun_with, listing)).earlier
        self._replace_window()

    @property
    def _has_moved(self) -> bool:
        return [one.path for one in self._before.data.sets] != [redact(one.path) for one in self._job.data.sets]

    def _list(self, previous: Listing | None) -> Listing:
        try:
            listing = list_data(self._job.data)
        except (JobError, RunError) as error:
            if previous is None or self._has_moved:
                raise
            train, (step, epoch, *_) = self._job.train, self.checkpoint.cursor
            if step >= (train.steps or math.inf) or epoch >= (train.epochs or math.inf):
                return previous  # at most the export is left
            if isinstance(error, NoData):
                raise Outage(
                    f"The run's data is gone or empty ({str(error).partition('. ')[0]}).",
                    "Put it back, or set data.path to its new place, and run the same command again.",
                ) from None
            kind = JobError if isinstance(error, JobError) else RunError
            remedy = "If the files that were listed are unchanged, data.relist=false carries on with just those."
            raise kind(f"{error} {remedy}") from None
        if previous is None:
            return listing
        datasets = []
        for old, new in zip(previous.datasets, listing.datasets, strict=True):
            if old.format != new.format:
                raise JobError(
                    f"{new.root} has {new.format} data, and the run in {self._folder} trained on {old.format} data. "
                    "Restore that to carry the run on, or choose another output to start another."
                )
            datasets.append(replace(new, name=old.label))
        return Listing(datasets, listing.shards)

    def _compare(self, previous: Listing, comparison: Comparison) -> None:
        differs = previous.key != self.listing.key
        self.changes = changes = comparison.changes if differs else Changes()
        if not differs:
            return
        if self._has_moved and 2 * (len(changes.removed) + len(changes.changed)) > changes.before:
            was = ", ".join(one.path for one in self._before.data.sets)
            raise JobError(
                f"{self._folder} holds a run on other data: data.path was {was}, and the new one is no copy of that "
                f"({changes}). Restore it to carry the run on. '--from {self._folder}' starts another run with its "
                "weights, and --fresh one from step 0."
            )
        cursor, state = self.checkpoint.cursor, self.state
        numbers = map(len, (changes.added, changes.changed, changes.removed, changes.touched))
        relistings = [*state.relistings, Relisting(cursor.step, state.listing, *numbers)]
        holdout = state.holdout and [one._replace(shard=comparison.holder_of(*one[:2])) for one in state.holdout]
        self.state = replace(state, relistings=relistings, holdout=holdout)
        if changes.is_certain:
            joining = f" New samples join from epoch {state.epoch + 2}." if changes.added else ""
            # One changed table can hold most of the samples.
            sizes = "".join(
                f" {new.label} has {count(new.samples, 'sample')}, and had {old.samples:,}."
                for old, new in zip(previous.datasets, self.listing.datasets, strict=True)
                if new.counted and new.format != "folder" and new.samples != old.samples
            )
            self.warnings.append(f"The data changed after step {cursor.step}: {changes}.{sizes}{joining}")
        if (changes.changed or changes.removed) and not state.window and cursor.batch:
            self.warnings.append(
                f"The checkpoint of step {cursor.step} does not record its window's samples, so the rest of epoch "
                f"{cursor.epoch + 1} may repeat or miss some."
            )

    def _begin_epoch_again(self, step: int) -> None:
        cursor = self.checkpoint.cursor
        self.state = replace(self.state, window=None, missed=(), replacements=(), unusable=frozenset())
        again = f" Epoch {cursor.epoch + 1} begins again, so its samples so far come twice." if any(cursor[2:]) else ""
        self.warnings.append(
            f"At step {step}, the run's listing in {self._folder} was missing or damaged, and the data had changed."
            + again
        )
        self.checkpoint = replace(self.checkpoint, cursor=Cursor(step, cursor.epoch))

    def _replace_window(self) -> None:
        """After a stop for skipped samples, those are tried again at once. Another micro-batch size is cut anew."""
        job, state, cursor, counts = self._job, self.state, self.checkpoint.cursor, Counter(self.checkpoint.counts)
        retries = is_over_limit(counts, job.data.max_skipped) and cursor.step < (job.train.steps or math.inf)
        recuts = job.train.micro != self._before.train.micro and cursor.batch > 0
        if recuts and not state.window:
            raise JobError(
                f"train.micro_batch_size was {self._before.train.micro}, and the checkpoint of step {cursor.step} "
                "cannot take another. Restore it until the next checkpoint. --fresh starts another run from step 0."
            )
        if retries:
            counts["indexed"] -= counts["unindexed"]
            counts["unindexed"] = counts["unreadable"] = 0
            self.checkpoint = replace(self.checkpoint, counts=dict(counts))
        if not (window := state.window) or not (recuts or (retries and state.missed)):
            return

        settings = Settings.of(job, self._multiple)
        as_cut = replace(settings, micro_batch_size=self._before.train.micro)
        epochs = Epochs(as_cut, self.listing.shards, lambda shards: [], state, self.earlier)
        undrawn = epochs.undrawn(window, cursor.batch) if cursor.batch else []
        shard_of, ids = {one.id: one.shard for one in window.members}, defaultdict[int, list[str]](list)
        for name in undrawn:
            ids[shard_of[name]].append(name)
        missed = state.missed if retries else ()
        for visit in missed:
            ids[visit.shard] += visit.ids or ()
        visits = [Visit(shard, ids=names) for shard, names in ids.items() if names]
        visits += [visit for visit in missed if visit.ids is None]
        if not visits:
            return
        listed = epochs.listed(window.epoch)
        drawn, left = len(window.members) - len(undrawn), sum(one.size(listed[one.shard]) for one in visits)
        replacement = Replacement(window.number, drawn / (drawn + left), windows.of_visits(listed, settings, visits))
        replacements = [*state.replacements, replacement]
        self.state = replace(state, window=None, replacements=replacements, missed=() if retries else state.missed)
        counts["indexed"] = max(0, counts["indexed"] - len(undrawn))  # they are counted again
        counts["retries"] += bool(missed)
        cursor = Cursor(cursor.step, window.epoch, window.number)
        self.checkpoint = replace(self.checkpoint, cursor=cursor, counts=dict(counts))
        if missed:
            log.info(f"Trying {count(left - len(undrawn), 'skipped sample')} again.")
