"""The ordered, resumable stream, for a training loop of the user's own."""

import base64
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from orchestrator.api import inspection, stream_setup
from orchestrator.api.stream_session import Iterators, StreamSession, logger, to_logger
from orchestrator.cache.keys import digest
from orchestrator.cluster.interface import choose_gloo_interface
from orchestrator.cluster.pool_autoscaler import Load
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import JobError
from orchestrator.events import Emit
from orchestrator.job import Data, Job, code
from orchestrator.job.data import LATER_OPTIONS
from orchestrator.lazy import torch
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import MicroBatch, MicroStep
from orchestrator.logs import shown_by
from orchestrator.runfolder import JsonObject
from orchestrator.schedule import Cursor
from orchestrator.sources import files
from orchestrator.sources.base import FILTERED, ListingWarnings
from orchestrator.sources.captions import recoded_warning
from orchestrator.sources.changes import Comparison
from orchestrator.sources.listing import Listing
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.text import printable
from orchestrator.training.distributed.context import DistributedContext

if TYPE_CHECKING:
    from orchestrator.models.types import dtype as DType

Cpus = Literal["auto"] | float | Sequence[float]

FORMAT_VERSION = 1
_SKIPS_SHOWN = 10
_EMPTY_BATCHES_IN_A_ROW = 100


class Stream(Iterator[Any]):
    """Batches from CPU actors, in an order that depends only on the records, the batch size and the seed.

    `records` is anything with a length and an index, or a folder, pattern or URI whose files become records with a
    `name` and their `data`. `decode` makes a sample of one, and may raise `Unusable` to skip it. `collate` makes a
    batch of a list of samples, by default as a `DataLoader` does. `batch_size` is for each rank. It runs for `epochs`,
    or `steps`, or else one epoch.
    """

    def __init__(
        self,
        records: Any,
        decode: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        *,
        batch_size: int = 8,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        cpus_per_worker: Cpus = "auto",
        prefetch: int = 3,
    ) -> None:
        from orchestrator.stream.records import MAX_RECORDS, RecordSchedule, RecordSource

        resources = {"cpus_per_worker": cpus_per_worker, "prefetch": prefetch}
        job = _job_of({"path": "records"}, batch_size, epochs, steps, seed, resources)
        self._prepare(job)
        root = None
        if isinstance(records, str | os.PathLike):
            root, records = _list_files(records)
        elif not (hasattr(records, "__len__") and hasattr(records, "__getitem__")) or isinstance(records, Mapping):
            raise JobError(f"The records are a {type(records).__name__}, which has no positions. Give a list of them.")
        if not 0 < len(records) <= MAX_RECORDS:
            raise JobError(f"There are {len(records):,} records. Give between 1 and {MAX_RECORDS:,}.")
        if collate is None:
            from torch.utils.data import default_collate as collate
        train = job.train
        schedule = RecordSchedule(len(records), train.batch_size, train.seed, shuffle, train.epochs, train.steps)
        packed = code.pack((records, decode, collate), "The records, decode or collate")
        self._source = RecordSource(schedule, packed, root, Credentials.of_this_process())
        self._identity |= {"records": len(records), "shuffle": shuffle, "files": root and digest(records).hex()}

    @staticmethod
    def images(
        path: str | os.PathLike[str] | Sequence[object],
        *,
        batch_size: int = 8,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        cpus_per_worker: Cpus = "auto",
        prefetch: int = 3,
        **data: object,
    ) -> "Stream":
        """Bucketed images from anything that `data.path` takes. `data` has any other keys of that section.

        A batch is a dictionary of `caption`, `id`, `weight`, and as (n, 3, height, width) uint8 `image` and any
        `control`, `loss_mask`, `reference_0`, `reference_1` and so on. With `frames`, a batch of clips has `image` as
        (n, 3, frames, height, width).
        """
        if "model" in data:
            raise JobError("Stream.images gives pixels. For a model's latents and text, call Stream.latents.")
        resources = {"cpus_per_worker": cpus_per_worker, "prefetch": prefetch}
        return ImageStream(_job_of({"path": path, **data}, batch_size, epochs, steps, seed, resources))

    @staticmethod
    def latents(
        model: str | os.PathLike[str] | Mapping[str, object] | Job,
        path: str | os.PathLike[str] | Sequence[object] | None = None,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        device: "str | int | torch.device | None" = None,
        dtype: "DType | None" = None,
        cache: bool | str | os.PathLike[str] | Mapping[str, object] | None = None,
        encoders: Literal["trainer"] | Mapping[str, object] | None = None,
        cpus_per_worker: Cpus | None = None,
        prefetch: int | None = None,
        **data: object,
    ) -> "Stream":
        """As `images`, through a model's frozen encoders and the cache that training uses.

        `model` is a value for `model.path`, that section as a mapping, or a `Job`, whose settings hold wherever no
        argument is given. `cache` is a folder, False, or that section. `encoders` is `resources.encoders`.

        A batch is a dictionary of `latents`, `text` and whichever the family has of `pooled`, `mask` and `time_ids`,
        any `control`, `loss_mask`, `reference_0` and so on, and `caption`, `id`, `weight`. Its tensors are on `device`,
        which also encodes what the cache lacks unless there is a pool. By default that is the current GPU, if there is
        one, and `dtype` is fp32.
        """
        from orchestrator.api.latent_stream import LatentStream, job_of

        train = {"batch_size": batch_size, "micro_batch_size": batch_size, "epochs": epochs, "steps": steps}
        resources = {"encoders": encoders, "cpus_per_worker": cpus_per_worker, "prefetch": prefetch}
        job = job_of(model, path, data, train | {"seed": seed}, cache, resources)
        return LatentStream(job, device, dtype, steps_of_job=isinstance(model, Job) and steps is None)

    def _prepare(self, job: Job) -> None:
        self._job, self._stages = job, Stages()
        self._identity: dict[str, object] = {"batch_size": job.train.micro, "seed": job.train.seed}
        self._cursor, self._ended, self._warned_of_encoding = Cursor(), False, False
        self._session: StreamSession | None = None
        self._previous: MicroBatch | None = None
        self.epoch = 0
        """Of the latest batch, from 1."""
        self.weight = 1.0
        """0 for a batch that only keeps this rank in step with the others, and otherwise 1. Multiply the loss by it."""
        self.skipped: dict[str, str] = {}
        """The reason for each record that this rank has skipped."""
        self.actors = 0
        self.waited = 0.0
        """Seconds that the loop has waited for batches after the first."""
        self.encoded = {"images": 0, "captions": 0}
        """What was encoded for this rank's batches, since the cache lacked it."""

    @property
    def step(self) -> int:
        """Of the latest batch, from 1."""
        return self._cursor.step

    def state_dict(self) -> JsonObject:
        """The place after the latest batch, as plain values. It is the same on all ranks."""
        return {"format_version": FORMAT_VERSION, "cursor": list(self._cursor), "stream": dict(self._identity)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from there, with any number of ranks."""
        if not isinstance(state, Mapping) or not {"format_version", "cursor", "stream"} <= state.keys():
            raise JobError("This is not a stream's state. Give what state_dict() returned.")
        if state["format_version"] > FORMAT_VERSION:
            raise JobError("This state was written by a newer orchestrator. Upgrade to carry it on.")
        before, now = state["stream"], self._identity
        if changed := [key for key in {**before, **now} if before.get(key) != now.get(key)]:
            differences = "; ".join(f"{key} was {before.get(key)}, and is now {now.get(key)}" for key in changed)
            raise JobError(f"The state is of another stream: {differences}. Restore them, or start without the state.")
        self.close()
        self._cursor, self._ended = Cursor(*state["cursor"]), False

    def close(self) -> None:
        """Give the actors' CPUs back. Iterating again carries on from the same place."""
        if self._session:
            self._session = None
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        try:
            if self._session is None:
                self._open()
            while micro_step := self._take():
                self._note(micro_step)
                if batch := self._own_or_filler(micro_step):
                    self.weight, self._previous, self._empty = float(batch is micro_step.batch), batch, 0
                    return self._unpack(batch, micro_step)
            self._finish()
            if self._previous is None and self._began_at_start and self._stages.refuses_late:
                raise JobError("The filters of data.stages leave no sample. Loosen them.")
        except BaseException:
            self.close()
            raise
        self._ended = True
        self.close()
        raise StopIteration

    def _finish(self) -> None:
        self._world.gather(None)  # rank 0 must not end the stream while another still reads it

    def _open(self) -> None:
        if DistributedContext.is_initialized():
            choose_gloo_interface()
        self._world = DistributedContext.current()
        if not DistributedContext.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise JobError("Each rank would get the same batches. Call torch.distributed.init_process_group first.")
        self._session = StreamSession(self._world, self._job.resources, self._stages, self._open_stream)
        self._finalizer = weakref.finalize(self, self._session.close)
        self._previous, self._empty, self._began_at_start = None, 0, not self.step
        self._came_at: float | None = None

    def _open_stream(self, plan: ScalingPlan, node: str, emit: Emit) -> Iterators:
        from orchestrator.stream.graph import open_records

        return open_records(self._source, self._cursor, plan, node, emit)

    def _unpack(self, batch: MicroBatch, micro_step: MicroStep) -> object:
        """`batch` is the micro-step's, or one that stands in for it."""
        return pickle.loads(batch.arrays["packed"].data)

    def _take(self) -> MicroStep | None:
        session, asked = self._session, time.perf_counter()  # a signal handler may close the stream during the wait
        assert session is not None
        micro_step = next((one for one in session.micro_steps if one.step or one.error), None)
        now = time.perf_counter()
        if micro_step and not micro_step.error and self._came_at is not None:
            self.waited += now - asked
            if self._world.rank == 0:  # the others are taken to fare alike
                spent = {stage: amount * self._world.size for stage, amount in micro_step.spent.items()}
                session.loads.append(Load(1, self._job.train.micro, now - self._came_at, now - asked, spent))
        self._came_at = now
        return micro_step

    def _note(self, micro_step: MicroStep) -> None:
        if micro_step.error:
            raise micro_step.error
        assert micro_step.step is not None
        self._cursor, self.epoch, self.actors = micro_step.step.after, micro_step.step.epoch, micro_step.pools[0]
        if micro_step.step.recoded and not self._warned_of_encoding:
            self._warned_of_encoding = True
            logger.warning(printable(recoded_warning(micro_step.step.recoded)))
        for skip in micro_step.skipped:
            if skip.reason != FILTERED:
                if skip.id not in self.skipped and len(self.skipped) < _SKIPS_SHOWN:
                    logger.warning(printable(f"Skipped {skip.id}: {skip.reason}"))
                self.skipped[skip.id] = skip.reason
        if micro_step.batch and not micro_step.has_samples:
            self._empty += any(skip.reason != FILTERED for skip in micro_step.batch.skipped)
        if self._empty >= _EMPTY_BATCHES_IN_A_ROW:
            raise JobError(
                f"No record of {self._empty} batches in a row could be used. The stream's skipped has the reasons."
            )

    def _own_or_filler(self, micro_step: MicroStep) -> MicroBatch | None:
        """Among several ranks, one that has no batch in this step repeats its last, or at first takes another's."""
        own = micro_step.batch if micro_step.has_samples else None
        if self._world.size == 1:
            return own
        if self._previous or all(having := self._world.gather(own is not None)):
            return own or self._previous
        lends = any(having) and having.index(True) == self._world.rank
        lent: MicroBatch | None = next(filter(None, self._world.gather(own if lends else None)), None)
        return own or lent


class ImageStream(Stream):
    def __init__(self, job: Job) -> None:
        with shown_by(to_logger):
            job, config = stream_setup.config_of(job)
        self._prepare(job)
        self._config, self._stages, self._listing, self._present = config, config.stages, "", config.listing
        apart = {"path", "max_skipped", "outage_seconds", "stages", "relist", "regularization"}
        apart |= {name for name in LATER_OPTIONS if getattr(config.data, name) == Data.model_fields[name].default}
        self._identity |= config.data.model_dump(mode="json", exclude=apart)
        filters = [call.stage.version for call in config.stages.calls if call.kind == "filter" and not call.on_pixels]
        self._identity |= {"filters": filters, "path": [info.root for info in config.listing.datasets]}
        own = [one.filter for one in config.data.sets]
        thresholds = [
            [one.stage.min_score, one.stage.max_similarity] for one in config.stages.models if one.stage.filter
        ]
        # None where unused, as in the states of jobs without them.
        self._identity |= {"filter": own if any(own) else None, "thresholds": thresholds or None}
        transforms = [config.settings.transforms[place] for place in config.settings.transforms_by_set]
        self._identity |= {"transforms": [[list(one.resolutions), *one[1:-1]] for one in transforms] or None}
        clips = [one.clips and [list(one.clips.frames), *one.clips[1:]] for one in transforms]
        self._identity |= {"clips": clips if any(clips) else None}
        partners = [[one.references, one.mask] for one in config.data.sets]
        self._identity |= {"references_and_masks": partners if any(map(any, partners)) else None}

    def state_dict(self) -> JsonObject:
        self._listing = self._listing or base64.b64encode(self._config.listing.to_bytes()).decode()
        return super().state_dict() | {"listing": self._listing}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With the files that the stream began with, whatever has been added since."""
        super().load_state_dict(state)
        self._listing = state["listing"]
        listing, present, earlier = Listing.from_bytes(base64.b64decode(self._listing)), self._present, None
        if listing.key != present.key and listing.formats == present.formats:  # they are read as they are now
            listing, earlier = present, Comparison(self._config.data, listing, present).earlier._replace(lasts=True)
        self._config = replace(self._config, listing=listing, earlier=earlier)

    def _open_stream(self, plan: ScalingPlan, node: str, emit: Emit) -> Iterators:
        from orchestrator.stream.graph import open_stream

        return open_stream(self._config_for(plan.workers), self._cursor, plan, node, emit, quiet=True)

    def _config_for(self, ranks: int) -> StreamConfig:
        return replace(self._config, settings=replace(self._config.settings, micro_batches=ranks))

    def _unpack(self, batch: MicroBatch, micro_step: MicroStep) -> object:
        rows = [row for row, name in enumerate(batch.ids) if name is not None]
        tensors = {name: torch.from_numpy(array[rows]) for name, array in batch.arrays.items()}
        images = {name: one.movedim(-1, 1) for name, one in tensors.items() if one.ndim >= 4}
        if (floor := tensors.get("mask_floor")) is not None:
            least = (255 * floor).round().to(torch.uint8)[:, None, None, None].expand(-1, 3, *batch.bucket.size[::-1])
            images["loss_mask"] = torch.maximum(images.get("loss_mask", least), least)
        captions, ids = ([column[row] for row in rows] for column in (batch.fields["caption"], batch.ids))
        return images | {"caption": captions, "id": ids, "weight": tensors["weights"] * self.weight}


def _job_of(
    data: JsonObject, size: int, epochs: int | None, steps: int | None, seed: int, resources: JsonObject
) -> Job:
    """The arguments are checked as the settings of the same names."""
    epochs = 1 if epochs is None and steps is None else epochs
    train = {"batch_size": size, "micro_batch_size": size, "seed": seed, "steps": steps, "epochs": epochs}
    return Job(model={"path": inspection.NO_MODEL}, data=data, train=train, resources=resources)


def _list_files(path: str | os.PathLike[str]) -> tuple[Location, Sequence[str]]:
    location = Location.parse(path)
    try:
        root, entries = files.find(location, ListingWarnings())
    except OSError as error:
        reason = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be listed ({error})"
        raise JobError(f"{location} {reason}. Correct the path, or give a list of records.") from None
    return root, [entry.path for entry in entries]
