"""Choosing the training pictures that scores compare the samples with. A run chooses once, and keeps them."""

from collections.abc import Iterator
from itertools import islice

from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import decode_images
from orchestrator.loading.index import Indexes, schedule_of
from orchestrator.logs import log
from orchestrator.runfolder import training_images
from orchestrator.runfolder.stored import Damaged
from orchestrator.schedule.draws import Batcher, Candidate
from orchestrator.seeding import seed_for
from orchestrator.sources.images.isolation import Isolated
from orchestrator.sources.reader import Reader
from orchestrator.sources.user_stages import middle_frame
from orchestrator.training.config import WorkerConfig

MOST_IMAGES = 32
_MOST_TRIED = 32 * MOST_IMAGES
_SHARDS, _SEQUENTIAL_SHARDS = 8, 2  # at a time. A sequential one is read whole
_SHORTER_SIDE = 512


def keep(config: WorkerConfig) -> None:
    """Once the folder is claimed. A run that has a checkpoint keeps its own, whatever has become of the data."""
    folder = config.folder
    if config.checkpoint and folder.training_images.exists():
        try:
            training_images.read(folder)
            return
        except Damaged as error:
            log.warning(f"{error} The pictures are chosen again, and are the same unless the data has changed.")
    if not (images := list(islice(_images(config.stream), MOST_IMAGES))):
        raise JobError(
            "validation.metrics compares the samples with training pictures, and none that was tried could be used. "
            "'orchestrator inspect' gives the reasons. Mend the data, or remove that metric."
        )
    training_images.write(folder, images)


def _images(config: StreamConfig) -> Iterator[Image.Image]:
    reader, batcher = Reader(config.data, config.listing.datasets, config.largest_sequential), Batcher(config.settings)
    with Isolated() as isolated:  # a file or a stage that crashes its process must not end the driver
        for candidate in islice(_candidates(config, reader), _MOST_TRIED):
            (batch,), (sample, shard, _) = batcher.centred([candidate]), candidate
            options = reader.sources[shard.dataset].options
            try:
                files = {name: reader.read(shard, ref) for name, ref in sample.fields.items()}
                pixels, _ = isolated(decode_images, batch.draws[0], batch.bucket, files, options, config.stages)
            except Unusable:  # training names it
                continue
            image = Image.fromarray(middle_frame(pixels["image"]))
            longest = round(_SHORTER_SIDE * max(image.size) / min(image.size))
            image.thumbnail((longest, longest), Image.Resampling.LANCZOS)
            yield image


def _candidates(config: StreamConfig, reader: Reader) -> Iterator[Candidate]:
    """In a seeded order, without the holdout and regularisation images."""
    settings, indexes = config.settings, Indexes(config, reader, cache=None)
    seen = {one.id for one in schedule_of(config, reader, indexes=indexes).epochs.held_out}
    shards = sorted(
        (one for one in config.listing.shards if one.dataset not in settings.regularization),
        key=lambda one: seed_for(settings.seed, "training images", one.dataset, one.name),
    )
    at_once = _SEQUENTIAL_SHARDS if config.largest_sequential else _SHARDS
    for start in range(0, min(len(shards), MOST_IMAGES * at_once), at_once):
        some = shards[start : start + at_once]
        found = [(one, shard) for shard, samples in zip(some, indexes.get(some), strict=True) for one in samples]
        for sample, shard in sorted(found, key=lambda one: seed_for(settings.seed, "training images", one[0].id)):
            if not sample.skipped and sample.id not in seen:
                seen.add(sample.id)
                yield Candidate.of(sample, shard, settings)
