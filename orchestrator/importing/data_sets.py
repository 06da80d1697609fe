"""Other trainers' data sets, each with settings of its own, as a job's one `data` section."""

import math
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.importing.config import Setting, read_text
from orchestrator.importing.draft import Draft
from orchestrator.importing.notes import Kind
from orchestrator.job import Data, DataSet
from orchestrator.sources import videos
from orchestrator.sources.listing import list_data

_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".avif", ".jxl")
_OF_TRAINING = ("crop", "flip", "caption_dropout", "tag_dropout")  # held-out samples take no notice of them


@dataclass
class Imported:
    """One data set."""

    origin: list[Setting]
    """What names it in the config."""
    options: dict[str, Any]
    """A `DataSet`'s keys, and `max_aspect`, which here applies to all."""
    resolutions: list[int] = field(default_factory=list)
    replaced_by: str | None = None
    """The draft's `given_path`, unless this one is held out."""

    @property
    def folder(self) -> Path | None:
        """Where it is on this machine."""
        path = os.path.expanduser(self.options["path"] if self.replaced_by is None else self.replaced_by)
        return Path(os.path.abspath(path)) if os.path.isdir(path) else None

    def has(self, pattern: str, endings: Collection[str]) -> bool:
        return bool(self.folder and any(one.suffix.lower() in endings for one in self.folder.glob(pattern)))

    def without_subfolders(self, draft: Draft) -> None:
        if self.has("[!.]*/**/*", _IMAGES):
            reason = (
                "The images in its subfolders are trained on too, which the other trainer left out. Move them away."
            )
            draft.note(Kind.MAJOR, self.origin, reason)

    def without_videos(self, draft: Draft, settings: list[Setting]) -> None:
        """For a video model's stills."""
        self.options["frames"] = 1
        if self.has("**/*", videos.SUFFIXES):
            reason = "A frame of each video in this folder is trained on too, which the other trainer left out."
            draft.note(Kind.MAJOR, settings, reason)

    def without_caption_files(self, draft: Draft, settings: list[Setting]) -> None:
        if not self.folder or self.has("**/*", (".txt", ".caption")):
            reason = "A .txt file beside an image is its caption here, which the other trainer did not read."
            draft.note(Kind.MAJOR, settings, reason)

    def with_caption_ending(self, draft: Draft, settings: list[Setting], ending: str) -> None:
        if ending.lstrip(".") not in ("txt", "caption", "text", "prompt", "json"):
            draft.note(Kind.TO_DO, settings, "Captions are read from .txt and .caption files. Rename these.")
        elif ending.lstrip(".") != "txt" and self.has("*", (".txt",)):
            self.without_caption_files(draft, settings)

    def with_first_lines(self, draft: Draft, settings: list[Setting], ending: str) -> None:
        for file in self.folder.rglob("*") if self.folder else ():
            with suppress(JobError):  # a run reports the files that cannot be read
                if file.name.endswith(f".{ending.lstrip('.')}") and file.is_file() and "\n" in read_text(file).strip():
                    reason = (
                        f"Caption files such as {file.name} have several lines, of which the other trainer used only "
                        "the first. Here all are the caption. Delete the others."
                    )
                    draft.note(Kind.MAJOR, settings, reason)
                    return

    def with_tag_dropout(self, draft: Draft, settings: list[Setting], chance: float) -> None:
        if chance:
            self.options["tag_dropout"] = chance
            reason = "Tags are dropped in data.shuffle_variants fixed ways for each caption. For more, raise that."
            draft.note(Kind.MINOR, settings, reason)

    def without_file_names(self, draft: Draft, settings: list[Setting]) -> None:
        reason = "File names are no captions here. Write a .txt file for each image, or set data.default_caption."
        draft.note(Kind.TO_DO, settings, reason)


def side_of(draft: Draft, settings: list[Setting], width: float, height: float | None = None) -> int:
    """The resolution whose buckets have about that many pixels."""
    multiple = 8 if draft.family in ("sd", "sdxl") else 32 if draft.family in ("sana", "wan5b") else 16
    side = max(1, round(math.sqrt(abs(width * (height or width))) / multiple)) * multiple
    if side != width or height not in (None, width):
        draft.note(Kind.CONVERTED, settings, f"Buckets have about {side} × {side} pixels, in each image's own shape.")
    return side


def samples_in(options: dict[str, Any]) -> int | None:
    """The draws in an epoch, as a run would list them. Only what is on this machine is counted."""
    if not os.path.exists(os.path.expanduser(options["path"])):
        return None
    try:
        own = {key: one for key, one in options.items() if key in DataSet.model_fields}
        return sum(shard.samples * shard.repeats for shard in list_data(Data(**own)).shards)
    except (JobError, ValueError):
        return None


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """Without what goes without saying. A folder's name gives repeats only where a trainer asks for that."""
    fields, options = DataSet.model_fields, {"kohya_folders": False} | options
    options = options | ({} if options.get("shuffle_tags") or options.get("tag_dropout") else {"keep_tags": 0})
    return {key: options[key] for key in fields if options.get(key) not in (None, "", fields[key].default)}


def missing(draft: Draft) -> str:
    """The path for a config that names no data."""
    if isinstance(given := draft.given.get("data.path"), str):
        return given
    if not given:
        draft.note(Kind.TO_DO, [], "No data set was found in the config. Set data.path.")
    return "/path/to/images"


def held_out(draft: Draft, found: Sequence[Imported]) -> None:
    if found:
        draft["validation.data"] = _plain(found[0].options | {"repeats": 1} | dict.fromkeys(_OF_TRAINING))
    for other in found[1:]:
        draft.note(Kind.SAME_WEIGHTS, other.origin, "There is one held-out set, validation.data.")


def combine(draft: Draft, found: Sequence[Imported]) -> None:
    """Into the draft, once it has its batch size."""
    is_paired = all(one.options.get("references") for one in found) or "data.references" in draft.given
    if draft.is_editor and not (found and is_paired):
        draft.note(Kind.TO_DO, [], "This model learns from pairs. Set data.references to the pictures before the edit.")
    if not found:
        draft["data.path"] = missing(draft)
        _count(draft)
        return
    origins = [setting for one in found for setting in one.origin]
    draft["data.max_aspect"], *others = [one.options.get("max_aspect") for one in found]
    if any(other != draft["data.max_aspect"] for other in others):
        draft.note(Kind.MINOR, origins, "These differ in data.max_aspect, which is one for all. It is the first's.")

    # Trainers list a folder once for each resolution. Here it is listed once, and each draw picks a resolution.
    sets: dict[str, dict[str, Any]] = {}
    own_sides: dict[str, set[int]] = {}
    for one in found:
        options = _plain(one.options)
        repeats, identity = options.pop("repeats", 1), repr(options)
        if identity in sets:
            reason = "It counted once for each resolution or entry. That is in its repeats, and each draw picks a size."
            draft.note(Kind.CONVERTED, one.origin, reason)
        sets[identity] = options | {"repeats": repeats + sets.get(identity, {}).get("repeats", 0)}
        own_sides.setdefault(identity, set()).update(one.resolutions)
    first, *_ = own_sides.values()
    draft["data.resolution"] = _resolution(first)
    for identity, own in own_sides.items():
        if own != first and "data.resolution" not in draft.given:
            sets[identity]["resolution"] = _resolution(own) or "auto"

    listed = [
        {"path": one["path"]} | {k: v for k, v in one.items() if (k, v) != ("repeats", 1)} for one in sets.values()
    ]
    common = {key: one for key, one in listed[0].items() if all(other.get(key) == one for other in listed)}
    common = common if len(listed) == 1 or "path" not in common else {}
    if draft.given_path is not None:
        lost = dict.fromkeys(key for one in listed for key in one if key != "path" and key not in common)
        if listed[1:]:
            reason = f"The command's data.path replaces these {len(listed)} data sets."
            reason += f" What they did not share is left out: {', '.join(lost)}." if lost else ""
            draft.note(Kind.MAJOR, origins, reason)
        listed = [common := common | {"path": draft.given_path}]
    if draft["validation.data"] and draft.given_path != "":  # it would inherit them
        common = {key: one for key, one in common.items() if key in (*_OF_TRAINING, "path")}
        common = {key: one for key, one in common.items() if key != "path" or len(listed[0]) == len(common)}
    if "path" not in common:
        draft["data.path"] = [{key: one for key, one in options.items() if key not in common} for options in listed]
    for key, one in common.items():
        draft[f"data.{key}"] = one
    _count(draft)


def _resolution(sides: set[int]) -> list[int] | int | None:
    return sorted(sides, reverse=True) if len(sides) > 1 else min(sides, default=None)


def _count(draft: Draft) -> None:
    """The steps in an epoch of the job as it will be written, overrides included."""
    given = {key: one for key, one in draft.given.items() if key != "data.path" or draft.given_path == ""}
    section = {key[5:]: one for key, one in (draft.settings | given).items() if key.startswith("data.")}
    try:
        sets = Data(**{key: one for key, one in section.items() if key in DataSet.model_fields}).sets
    except ValueError:  # the job's validation will say what is wrong
        return
    counts = [samples_in(one.model_dump()) for one in sets if not one.regularization]
    if counts and all(counts):
        draws = (2 if len(counts) < len(sets) else 1) * sum(filter(None, counts))
        draft.steps_per_epoch = math.ceil(draws / (draft.given_count("train.batch_size") or draft["train.batch_size"]))
