"""A run's job.yaml. One that has lost lines is still a valid job, with defaults, so a checkpoint vouches for it."""

from collections.abc import Iterator

import yaml

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.job import Job, files
from orchestrator.runfolder import stored
from orchestrator.runfolder.stored import Damaged, JsonObject
from orchestrator.storage import Location

# What the trained tensors mean depends on these. No path is among them, so that users can name a base that has moved.
_OF_ADAPTERS = ("type", "rank", "alpha", "conv_rank", "conv_alpha", "lokr_factor", "text_encoder")
_MEANING = ("model.method", "model.prediction", *(f"model.lora.{key}" for key in _OF_ADAPTERS))
_PATTERNS = ("model.lora.rank_pattern.", "model.lora.alpha_pattern.")


def write(file: Location, settings: JsonObject) -> None:
    file.write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def read(file: Location, saved: JsonObject | None) -> Job:
    """`saved` has a checkpoint's settings. Raises `Damaged`."""
    if (content := stored.read(file)) is None:
        raise Damaged(f"{file} is missing.")
    try:
        job = Job.from_dict(written := files.parse(text.decode(content), str(file)))
    except (JobError, UnicodeError):
        raise Damaged(f"{file} is damaged (it holds no valid job).") from None
    if key := next(_lost_keys(saved or {}, written), None):
        raise Damaged(f"{file} is damaged ({key} is missing).")
    before, now = files.flatten(saved or {}), files.flatten(job.to_dict())
    meaning = [key for key in before if key in _MEANING or key.startswith(_PATTERNS)]
    if key := next((key for key in meaning if before[key] != now.get(key)), None):
        raise Damaged(f"{file} is damaged ({key} is not the one that was trained with).")
    return job


def _lost_keys(saved: JsonObject, written: JsonObject, within: str = "") -> Iterator[str]:
    for key, one in saved.items():
        is_section = isinstance(one, dict) and one and (within, key) != ("validation", "data")  # that may be removed
        if key not in written or (is_section and written[key] is None):
            yield key
        elif isinstance(one, dict) and isinstance(written[key], dict):
            yield from (f"{key}.{inner}" for inner in _lost_keys(one, written[key], key))
