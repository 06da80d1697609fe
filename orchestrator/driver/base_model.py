"""The base that a run began on. Its files are recorded in the run folder, and compared on resume and on export."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.job.files import flatten
from orchestrator.logs import log
from orchestrator.models import catalog
from orchestrator.models.family import Family
from orchestrator.models.io import checksums, expert_files, layout, lora_header
from orchestrator.models.io.checksums import Checksum
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.single_file import SingleFile
from orchestrator.runfolder import Checkpoint, RunFolder
from orchestrator.runfolder.folder import stored_settings, write_json
from orchestrator.storage import Location
from orchestrator.training.config import WorkerConfig

FORMAT_VERSION = 1
_TOP_CONFIGS = ("model_index.json", "scheduler_config.json")
_STARTS = ("model.lora.init", "model.controlnet_init")  # a checkpoint replaces their weights
_NOTES = ("_name_or_path", "_diffusers_version", "transformers_version")  # saving a model again changes them
Files = dict[str, Checksum]
Record = dict[str, Files]
"""By the setting that names them. No name holds a path, so a copy of the base has the same record."""


def check(job: Job, family: Family, folder: RunFolder, checkpoint: Checkpoint | None) -> set[str]:
    """Refuse a base that changed in place. Returns the settings whose files count as the same, wherever they are.

    It also chooses each part's weights, for every rank. A setting that names other files is the caller's to refuse.
    """
    if checkpoint is None:
        _check_earlier_runs(job.model, family)
        _variants(job.model, family)
        return set()
    before, now = flatten(checkpoint.settings), flatten(stored_settings(job))
    keys = ("path", "config", "vae", "merge", "from_scratch", *(["revision"] if family.files.revision else []))
    keys += ("expert",) if family.experts else ()  # only the weights of those that train are recorded
    other = {key for name in keys if before.get(key := f"model.{name}") != now[key]}
    same = _compare(job.model, family, folder, other)
    # Nothing can be compared for these, and the earlier setting cannot be restored without the files.
    for key in (*_STARTS, *sorted(other if _stored(folder) is None else ())):
        if _has_moved(before.get(key), now[key]):
            same.add(key)
            limit = "Its weights are not used again" if key in _STARTS else "Without base.json, nothing proves it"
            log.warning(f"{key} was {before[key]}, which is gone, and {now[key]} is taken for the same. {limit}.")
    return same


def _has_moved(before: object, now: object) -> bool:
    """Whether a setting's files are gone from this machine, and it names others of the same name in their place."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return before != now and all(old == new or _has_moved(old, new) for old, new in zip(before, now, strict=True))
    if not (isinstance(before, str) and isinstance(now, str) and os.path.isabs(before)):
        return False
    return not os.path.exists(before) and os.path.basename(before) == Location.parse(now).name


def family_of(folder: RunFolder, job: Job) -> Family:
    """A run's family, on the base that it was trained on."""
    family = catalog.identify(model := job.model)
    _compare(model, family, folder)
    return family


def record(config: WorkerConfig) -> None:
    """At each launch, after `check`."""
    job, family, folder = config.job, config.family, config.folder
    if config.checkpoint and _stored(folder):  # waiting for the cluster may have taken long
        _compare(job.model, family, folder)
    found = _record_of(job.model, family, _stored(folder) or {})
    write_json(folder.base, {"format_version": FORMAT_VERSION, "files": found})
    if variants := _variants(job.model, family):
        log.info(f"Weights: {', '.join(variants)}, for lack of the default ones")


def _compare(model: Model, family: Family, folder: RunFolder, other_settings: Collection[str] = ()) -> set[str]:
    if (before := _stored(folder)) is None:
        _variants(model, family)
        _warn_of_newer_files(model, family, folder)
        began = (folder.checkpoints.settings() or folder.snapshots.settings() or {}).get("model", {})
        if began.get("merge") and "type" not in began["lora"]:  # a release that merged only a plain LoRA's tensors
            for file in family.parts.merged:
                lora_header.require_plain(family, file)
        if model.merge and family.flow and folder.checkpoints.steps():
            log.warning(
                f"No base.json shows how the run {folder} read model.merge. All its tensors are applied now; an "
                "earlier release left out those of T5, and misread some of FLUX's last and modulation layers."
            )
        return set()
    now = _record_of(model, family, before)
    changed = {key: _changes(before[key], now[key]) for key in sorted(before.keys() & now.keys())}
    same = {key for key, changes in changed.items() if not changes}
    if same.issuperset(other_settings) and (key := min(changed.keys() - same, default=None)):
        changes = changed[key]
        listed = ", ".join(changes[:3]) + (f", and {len(changes) - 3} more" if len(changes) > 3 else "")
        raise JobError(
            f"{key} {_named_by(key, family)} has changed since the run {folder} began ({listed}). Restore the files, "
            f"or vouch for them by deleting {folder.base}. Either way the trained steps stay."
        )
    return same


def _changes(before: Files, now: Files) -> list[str]:
    changes = []
    for name in sorted(before | now):
        if name not in before or name not in now:
            changes.append(f"{name} is {'new' if name in now else 'no longer read, or gone'}")
        elif before[name].content != now[name].content:
            changes.append(f"{name} differs")
    return changes


def _check_earlier_runs(model: Model, family: Family) -> None:
    """An earlier run's LoRA is merged into that run's base, which must still be the one that it was trained on."""
    for file in family.parts.merged:
        if file.location.name in expert_files.EVERY_NAME and file.location.parent.name == "model":
            earlier = RunFolder(file.location.parent.parent)
            recorded = not file.location.is_web and _stored(earlier) and earlier.job.exists()
            if recorded and (job := earlier.read_job()).model.path == model.path:
                if family.experts and family.parts.single and job.model.expert != model.expert:
                    raise JobError(
                        f"{model.path} was the {job.model.expert} expert in {earlier}, and model.expert is "
                        f"{model.expert}. To train that one, give its own file as model.path, and the run as "
                        "model.merge."
                    )
                family_of(earlier, job)


def _stored(folder: RunFolder) -> Record | None:
    """None for a run that has none: an older one, or one whose user has vouched for its base."""
    try:
        stored = json.loads(folder.base.read())
        if stored["format_version"] > FORMAT_VERSION:
            raise JobError(f"{folder} was written by a newer orchestrator. Upgrade to open it.")
        return {key: {name: Checksum(*one) for name, one in files.items()} for key, files in stored["files"].items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _warn_of_newer_files(model: Model, family: Family, folder: RunFolder) -> None:
    if folder.base.exists():
        log.warning(f"{folder.base} is damaged, so nothing shows that {family.parts} is unchanged.")
        return
    paths = [file.location for _, _, file in _single_files(family)]
    for _, files, parts in _folders(model, family):
        paths += [] if files.revision else [Location.parse(files.path) / name for name in _names(files, parts)]
    with suppress(OSError):
        launched = os.stat(folder.job.path).st_mtime if folder.location.is_local else float("inf")
        if newer := [path for path in paths if path.is_local and os.stat(path.path).st_mtime > launched]:
            cause = f"{newer[0]} was modified after the run {folder} last started, and no base.json shows what it held"
            log.warning(f"{cause}. The base is taken as it is now.")


def _record_of(model: Model, family: Family, before: Record) -> Record:
    found: Record = {}
    for key, files, parts in _folders(model, family):
        if files.revision:
            found[key] = _of_commit(files, parts, before.get(key, {}))
        elif not (files is family.files and files.stamp):  # `model.revision` pins that one
            found[key] = _of_folder(files, parts, before.get(key, {}))
    for key, name, file in _single_files(family):
        found.setdefault(key, {})[name] = file.checksum(before.get(key, {}).get(name))
        if config := layout.peft_config(file.location):
            found[key][f"the config of {name}"] = checksums.of(config)
    return found


def _of_commit(files: ModelFiles, parts: Mapping[str, bool], before: Files) -> Files:
    """The version of a part is its variant. The run keeps to it, though it was chosen with no hub to ask."""
    found = {"the commit": Checksum("", str(files.revision))}
    for part in filter(parts.get, parts):
        name = f"the variant of {part or 'the weights'}"
        kept = before.get(name) if before.get("the commit") == found["the commit"] else None
        if chosen := files.weights(part, [kept.version or None] if kept else layout.VARIANTS):
            found[name] = Checksum(chosen.variant or "", chosen.variant or "")
        elif kept:  # not on this node, under HF_HUB_OFFLINE
            found[name] = kept
    return found


def _of_folder(files: ModelFiles, parts: Mapping[str, bool], before: Files) -> Files:
    names = ["config.json"] if files.is_config else _names(files, parts)
    found = {} if files.is_config else files.checksums(names, before)
    for name in names:
        if name.endswith(("config.json", "model_index.json")):
            settings = {key: one for key, one in (files.config(name) or {}).items() if key not in _NOTES}
            found[name] = Checksum("", hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest())
    return found


def _names(files: ModelFiles, parts: Mapping[str, bool]) -> list[str]:
    """The files that are read. Model cards, other formats and backups may come and go."""
    if files.is_config:
        return []
    names = list(_TOP_CONFIGS)
    for part, has_weights in parts.items():
        if has_weights:
            names += files.weight_files(part)
        elif part.startswith(("tokenizer", "processor", "image_processor")):
            names += files.small_files(part)
        else:
            names.append(layout.within(part, "scheduler_config.json" if part == "scheduler" else "config.json"))
    return [name for name in dict.fromkeys(names) if (Location.parse(files.path) / name).exists()]


def _folders(model: Model, family: Family) -> Iterator[tuple[str, ModelFiles, dict[str, bool]]]:
    """Each with its setting, and the subfolders that are read: whether their weights are too."""
    replaced, files = family.parts.replaced, family.files
    frozen = [part for part in ("vae", *family.text_parts, *family.vision_parts) if family.parts.has(part)]
    own = {part: part not in replaced for part in frozen if not isinstance(replaced.get(part), tuple)}
    for denoiser in family.denoisers:
        nested = denoiser if files.config(f"{denoiser}/config.json") else ""  # the first DDPMs keep it at the top
        own[nested] = denoiser not in replaced and not model.from_scratch
    small = ["scheduler", *(part.replace("text_encoder", "tokenizer") for part in family.text_parts)]
    small += ["processor"] * family.parts.has("processor") + ["image_processor"] * len(family.vision_parts)
    yield _key_of_folder(family), files, own | dict.fromkeys(small, False)
    if isinstance(vae := replaced.get("vae"), tuple):
        yield "model.vae", vae[0], {vae[1]: True}


def _single_files(family: Family) -> Iterator[tuple[str, str, SingleFile]]:
    """Each with its setting, and a name that renaming the file leaves alone, unless that gives it to another expert."""
    parts = family.parts
    if parts.single:
        yield "model.path", "the checkpoint", parts.single
    if isinstance(vae := parts.replaced.get("vae"), SingleFile) and vae is not parts.single:
        yield "model.vae", "the VAE", vae
    for number, file in enumerate(parts.merged, start=1):
        whose = f" of {expert_files.part_for(family, file)}" if family.experts else ""
        yield "model.merge", f"LoRA {number}{whose}", file


def _key_of_folder(family: Family) -> str:
    return "model.config" if family.parts.single else "model.path"


def _named_by(key: str, family: Family) -> str:
    if singles := [str(file.location) for own, _, file in _single_files(family) if own == key]:
        return ", ".join(singles)
    vae = family.parts.replaced.get("vae")
    return str(vae[0] if key == "model.vae" and isinstance(vae, tuple) else family.files)


def _variants(model: Model, family: Family) -> list[str]:
    return [
        f"{chosen.variant} for {part or files}"
        for _, files, parts in _folders(model, family)
        for part in filter(parts.get, parts)
        if (chosen := files.weights(part)) and chosen.variant
    ]
