"""Settings that have no effect in a job: refused where the run would train on other data or weights than the user
named, and otherwise warned of.

A setting counts only where it differs from its default, because a run's job.yaml has every key.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from orchestrator.driver import recipes
from orchestrator.errors import JobError
from orchestrator.job import Data, DataSet, Job
from orchestrator.job.code import Code
from orchestrator.job.data import DataOptions
from orchestrator.job.loss import parameters_of
from orchestrator.loading.dealing import why_not_joined
from orchestrator.logs import log
from orchestrator.models.family import Family
from orchestrator.models.io.files import is_stamp
from orchestrator.models.method import method_of
from orchestrator.models.noise_levels import is_uniform
from orchestrator.sources import hub
from orchestrator.sources.formats.detection import source_for
from orchestrator.sources.listing import Listing
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.training import sample_requests

DEFAULT_CACHE = ".orchestrator-cache"
_OF_CAPTIONS = (
    *("caption_prefix", "default_caption", "caption_lines", "trigger_word", "shuffle_tags", "caption_column"),
    *("tag_dropout", "caption_dropout"),
)
_OF_ROWS = ("parquet", "arrow", "lmdb", "table")


class Unused(NamedTuple):
    keys: list[str]
    """Empty where the job sets none of those in question."""
    reason: str
    remedy: str = ""
    """Other than removing the keys."""
    refused: bool = False
    besides: str = ""
    """What else to do if they are removed."""


def check(given: Job, job: Job, family: Family, resumed: bool = False) -> None:
    """`job` is `given` resolved. A `resumed` run cannot change its settings, so it is only warned."""
    found = [*_of_model(given, job, family), *_of_data(job.data), *_of_training(job, family)]
    _report([*found, *_of_validation(job, family), *_of_resources(job, family)], resumed)
    for warning in (*_without_masks(job.data), *recipes.warnings(job, family)):
        log.warning(warning)


def check_data(data: Data) -> None:
    """In place of `check`, where data is read without a model."""
    _report(_of_data(data), resumed=False)
    for warning in _without_masks(data):
        log.warning(warning)


def check_formats(job: Job, listing: Listing, resumed: bool = False) -> None:
    """The settings whose effect depends on what the data turned out to be."""
    _report(_of_formats(job.data, listing), resumed)


def _report(found: Iterable[Unused], resumed: bool) -> None:
    for one in sorted((one for one in found if one.keys), key=lambda one: not one.refused):
        names = one.keys if len(one.keys) <= 8 else [*one.keys[:7], f"{len(one.keys) - 7:,} more"]
        subject = f"{', '.join(names[:-1])} and {names[-1]} have" if names[1:] else f"{names[0]} has"
        them = "them" if names[1:] else "it"
        fact = f"{subject} no effect: {one.reason}."
        advice = f"{one.remedy}, or remove {them}{one.besides}." if one.remedy else f"Remove {them}."
        if one.refused and not resumed:
            raise JobError(f"{fact} {advice}")
        log.warning(fact if resumed else f"{fact} {advice}")


def _set(job: Job, *keys: str) -> list[str]:
    """Those of the keys that differ from their defaults."""
    found = []
    for key in keys:
        *parents, name = key.split(".")
        section = reduce(getattr, parents, job)
        if getattr(section, name) != type(section).model_fields[name].default:
            found.append(key)
    return found


def _idle_options(data: Data, names: Iterable[str], is_idle: Callable[[int, DataSet], bool]) -> list[str]:
    """The data sets' options that are set in vain. One that sets share is so only if it is for all of them."""
    sets, found = data.sets, []
    for name in names:
        default, shared = DataOptions.model_fields[name].default, getattr(data, name)
        values = [(number, getattr(one, name), is_idle(number, one)) for number, one in enumerate(sets)]
        sharing = [idle for _, value, idle in values if value == shared]
        found += [f"data.{name}"] if shared != default and sharing and all(sharing) else []
        found += [f"data.path[{at}].{name}" for at, value, idle in values if idle and value not in (default, shared)]
    return found


def _of_model(given: Job, job: Job, family: Family) -> Iterator[Unused]:
    model, data, title = job.model, job.data, family.title
    if "control" not in method_of(family, model).fields:
        yield Unused(
            _idle_options(data, ["control"], lambda *_: True),
            f"only a ControlNet reads control images, and model.method is {model.method}",
            "Set model.method=controlnet",
            refused=True,
            besides=" and keep the control images outside data.path",
        )
    if model.method in ("full", "controlnet"):
        alpha = ["model.lora.alpha"] if model.lora.alpha != model.lora.rank else []
        sizes = ("rank_pattern", "alpha_pattern", "conv_rank", "conv_alpha", "lokr_factor")
        keys = _set(job, "model.lora.rank", *alpha, *(f"model.lora.{key}" for key in ("dropout", *sizes)))
        remedy = "" if model.from_scratch else "Set model.method=lora"
        yield Unused(keys, f"model.method is {model.method}", remedy)
    if model.from_scratch:
        yield Unused(_set(job, "model.merge"), "the denoiser starts from random weights", refused=True)
    if given.model.revision != model.revision and not family.files.revision and not is_stamp(given.model.revision):
        yield Unused(_set(given, "model.revision"), f"{family.files} is not on the hub")
    if not _embeds_guidance(family):
        reason = f"it is for training a guidance-distilled model, which this {title} is not"
        remedy = "For sample grids set validation.guidance_scale" if family.captioned else ""
        yield Unused(_set(job, "model.guidance"), reason, remedy)
    if not family.encoders:
        yield Unused(_set(job, "model.encoder_precision", "cache.max_gb"), f"{title} has no frozen encoders")
    # A filter or an image stage may read the captions.
    if not family.captioned and all(stage.caption for stage in data.stages):
        keys = _idle_options(data, _OF_CAPTIONS, lambda *_: True) + _set(job, "data.stages")
        yield Unused(keys, f"{title} reads no captions")


def _embeds_guidance(family: Family) -> bool:
    return bool(family.denoiser_config.get("guidance_embeds"))


def _of_data(data: Data) -> Iterator[Unused]:
    sets = data.sets
    if all(one.regularization for one in sets):
        reason = "regularisation images are balanced against the other data sets, and there is no other"
        remedy = "List the subject's images in data.path too, with regularization: false"
        yield Unused(["data.regularization"], reason, remedy, refused=True)
    keys = _idle_options(data, ("keep_tags", "shuffle_variants"), lambda _, one: one.caption_forms == 1)
    yield Unused(keys, "tags are not shuffled", "Set data.shuffle_tags=true")
    keys = _idle_options(data, ["reference_resolution"], lambda _, one: not one.references)
    yield Unused(keys, "there are no references", "Set data.references")
    keys = _idle_options(data, ["fps", "clip_variants"], lambda _, one: not one.reads_videos)
    yield Unused(keys, "no videos are read", "Set data.frames")
    is_made = any(stage.mask for stage in data.stages)
    keys = _idle_options(data, ["mask_floor"], lambda _, one: not (one.mask or is_made))
    keys += _idle_options(data, ["missing_masks"], lambda _, one: not one.mask)
    yield Unused(keys, "there are no masks", "Set data.mask")
    if all(one.crop == "center" for one in sets) and data.crop_variants != Data.model_fields["crop_variants"].default:
        yield Unused(["data.crop_variants"], "data.crop is center", "Set data.crop=random")
    overruled = [
        f"data.{name}"
        for name, field in DataOptions.model_fields.items()
        if getattr(data, name) not in (field.default, *(getattr(one, name) for one in sets))
    ]
    yield Unused(overruled, "each data set in data.path has a value of its own", "Change the data sets' values")


def _without_masks(data: Data) -> Iterator[str]:
    for call in Stages.of(data.stages).calls if data.stages and any(one.mask for one in data.sets) else ():
        if call.parameters.has_default_mask:
            remedy = "If it moves pixels, remove the default, and return the mask too"
            yield f"{call.title} is not given the masks, since its parameter mask has a default. {remedy}."


def _of_training(job: Job, family: Family) -> Iterator[Unused]:
    train = job.train
    if is_uniform(train, family.flow):
        keys, remedy = _set(job, "train.logit_mean", "train.logit_std"), "Set train.timesteps=logit_normal"
        yield Unused(keys, "the timesteps are uniform", remedy)
    yield from (Unused(*one) for one in recipes.unused(job, family))
    if reason := why_not_joined(job):
        yield Unused(_set(job, "train.max_micro_batch_size"), reason)
    if train.loss != "huber":
        yield Unused(_set(job, "train.huber_delta"), "train.loss is not huber", "Set train.loss=huber")
    if isinstance(train.loss, Code) and "mask" not in parameters_of(train.loss):
        keys = [f"data.stages[{number}].mask" for number, stage in enumerate(job.data.stages) if stage.mask]
        keys += _idle_options(job.data, ["mask"], lambda *_: True)
        yield Unused(
            keys, f"the loss {train.loss} does not take mask", "Have it weight its errors by mask", refused=True
        )
    if train.optimizer == "adafactor":
        yield Unused(_set(job, "train.betas", "train.epsilon"), "Adafactor has constants of its own")
    if not {"wandb", "mlflow"} & set(job.tracking.to):
        yield Unused(_set(job, "tracking.project"), "tracking.to has neither wandb nor mlflow", "Add one of them")


def _of_validation(job: Job, family: Family) -> Iterator[Unused]:
    validation, remedy = job.validation, f"Set validation.{'prompts' if family.captioned else 'images'}"
    if not validation.images:
        yield Unused(_set(job, "validation.prompts"), "validation.images is 0", "Raise that")
    if family.captioned and not validation.prompts and int(validation.images) > 1:
        yield Unused(["validation.images"], "there is no prompt to draw", remedy)
    if family.captioned and not validation.prompts:
        yield Unused(_set(job, "validation.references", "validation.frames"), "there is no prompt to draw", remedy)
    if not (validation.has_held_out or (validation.images and (validation.prompts or not family.captioned))):
        yield Unused(_set(job, "validation.every"), "there is nothing to validate", f"{remedy} or validation.holdout")
    if not {"clip_text", "clip_image"} & set(validation.metrics):
        reason = "validation.metrics has neither clip_text nor clip_image"
        yield Unused(_set(job, "validation.clip_model"), reason, "Add one of them")
    # FLUX.1 schnell and the distilled FLUX.2 klein are sampled without guidance.
    schnell = "FluxPipeline" in family.pipelines and not _embeds_guidance(family)
    unguided = not family.captioned or schnell or family.parts.index.get("is_distilled")
    own = [{} if isinstance(one, str) else one.given() for one in validation.prompts or [""]]
    scales = {"validation.guidance_scale": validation.guidance_scale}
    scales |= {f"validation.prompts[{at}].guidance_scale": one.get("guidance_scale", 1) for at, one in enumerate(own)}
    keys = [key for key, scale in scales.items() if unguided and scale not in (family.guidance, 0, 1)]
    yield Unused(keys, f"this {family.title} draws without guidance")
    by_reason: dict[str, dict[str, None]] = {}
    for at, key, reason in sample_requests.ignored(family, validation.pictures):
        named = f"validation.prompts[{at}].{key}" if key in own[at] else f"validation.{key}"
        is_partly = key not in own[at] and "guidance_scale" in own[at]
        by_reason.setdefault(reason, {})[f"{named} in validation.prompts[{at}]" if is_partly else named] = None
    yield from (Unused(list(named), reason) for reason, named in by_reason.items())


def _of_resources(job: Job, family: Family) -> Iterator[Unused]:
    """What depends on the cluster is left alone, since one job is meant to run on any."""
    resources, pool = job.resources, job.resources.encoders
    if not job.cache.enabled:
        own = [] if Location.parse(job.cache.path or "").name == DEFAULT_CACHE else ["cache.path"]
        keys = own + _set(job, "cache.write", *(["cache.max_gb"] if family.encoders else []))
        yield Unused(keys, "cache.enabled is false", "Set that to true")
    if resources.workers in (1, (1, 1)) or job.train.micro_batches == 1:
        overlap = ["train.overlap"] if job.train.overlap is True else []
        keys = _set(job, "train.shard", *overlap, "train.compress_gradients", "train.distributed_backend")
        keys += _set(job, "train.timeout_minutes")
        remedy = "Lower train.micro_batch_size" if job.train.micro_batches == 1 else "Raise resources.workers"
        yield Unused(keys, "the job has only one worker", remedy)
    if resources.gpus_per_worker == 0:
        yield Unused(_set(job, "resources.accelerator_type"), "resources.gpus_per_worker is 0")
    if pool != "trainer" and pool.gpus == 0:
        yield Unused(_set(job, "resources.encoders.accelerator_type"), "resources.encoders.gpus is 0")


def _of_formats(data: Data, listing: Listing) -> Iterator[Unused]:
    infos = listing.datasets

    def in_formats(name: str, *formats: str) -> list[str]:
        return _idle_options(data, [name], lambda number, _: infos[number].format in formats)

    def has_no_table(number: int, _: DataSet) -> bool:
        return infos[number].format == "folder" and not infos[number].columns

    def has_no_keys(number: int, one: DataSet) -> bool:
        return has_no_table(number, one) and bool(one.caption_column) and not _has_json_captions(one, listing, number)

    def is_part(number: int, one: DataSet) -> bool:
        return not hub.is_name(one.path) and str(replace(Location.parse(one.path), query="")) != infos[number].root

    def is_other_file(number: int, one: DataSet) -> bool:
        """A single file, whose path does not have the split's name. A pattern's files are chosen by split."""
        below = str(replace(Location.parse(one.path), query="")).removeprefix(infos[number].root)
        named = re.search(rf"(?<![a-z]){re.escape(one.split or '')}(?![a-z])", one.path, re.IGNORECASE)
        return is_part(number, one) and not re.search(r"[*?\[{]", below) and not named

    reason = "it is for caption files, and these captions are cells"
    yield Unused(in_formats("caption_lines", *_OF_ROWS), reason, "Store each sample's captions as a list")
    reason = "the folder has no metadata file, so it has no columns"
    keys = _idle_options(data, ["caption_column"], has_no_keys)
    yield Unused(keys, f"{reason}, and no JSON file beside an image has that key", "Correct it, add a metadata.jsonl")
    yield Unused(_idle_options(data, ["image_column"], has_no_table), reason)
    reason, remedy = "data.path chooses the files itself", "Give the data set's folder"
    keys = _idle_options(data, ["subset"], is_part) + _idle_options(data, ["split"], is_other_file)
    yield Unused(keys, reason, remedy, refused=True)
    yield Unused(in_formats("kohya_folders", *_OF_ROWS, "webdataset"), "the data is no folder of images")
    yield Unused(in_formats("skip_unreachable", "folder", "webdataset", "lmdb"), "the data is no table of URLs")
    if data.window_mb != Data.model_fields["window_mb"].default and not any(one.sequential for one in listing.shards):
        yield Unused(["data.window_mb"], "no shard of this data is kept in temporary files", "Set data.window_samples")


def _has_json_captions(options: DataSet, listing: Listing, number: int) -> bool:
    source = source_for("folder", options, Location.parse(listing.datasets[number].root))
    shards = (shard for shard in listing.shards if shard.dataset == number)
    files = (record.caption_file for shard in shards for record in source.records(shard, lambda *_: None))
    return any(file and file.path.lower().endswith(".json") for file in files)
