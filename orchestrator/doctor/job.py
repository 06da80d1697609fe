"""A job's model, data and output, as `train` would meet them. Nothing is left behind, and no weights are downloaded."""

import itertools
import os
import tempfile
import uuid
from pathlib import Path

from orchestrator.api.inspection import NO_MODEL, Inspection, config_of
from orchestrator.doctor.checks import Failed
from orchestrator.driver import prepare
from orchestrator.driver.fallbacks import fallback_remarks
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.logs import shown_by
from orchestrator.models.family import Family
from orchestrator.sources.base import FILTERED, SKIPS_ALWAYS_ALLOWED
from orchestrator.storage import Location
from orchestrator.storage.location import free_bytes
from orchestrator.text import count, size

_SAMPLES = 64
_LEAST_FREE_BYTES = 10**9


def model(job: Job) -> str:
    return checked_model(job)[0]


def checked_model(job: Job) -> tuple[str, list[Path]]:
    """What was found, and the local weight files."""
    from safetensors import SafetensorError, safe_open

    job, family = prepare.identify(job)
    for part in family.text_parts:
        family.tokenizer(part)
    files = _weight_files(family)
    for file in files:
        try:
            safe_open(file, "np")  # it compares the header with the file's length
        except SafetensorError as error:
            raise Failed(f"{file} is damaged or cut off ({error}). Download or copy it again.") from None
    weights = f"Its {count(len(files), 'weight file')} open." if files else "Its weights were not read."
    side = max(job.data.resolutions)
    return f"{family.parts} is {family.title}, for model.method={job.model.method} at {side} px. {weights}", files


def _weight_files(family: Family) -> list[Path]:
    """Those in a local folder. A part that has none is an error."""
    root = Location.parse(family.files.path)
    if family.files.revision or family.files.is_config or not root.is_local:
        return []
    frozen = ["vae", *family.text_parts, *family.vision_parts] if family.encoders else []
    for part in frozen:
        if part not in family.parts.replaced and family.files.lacks_weights(part):
            raise Failed(f"{root / part} has no weights. Download the whole model again.")
    used = [part for part in (*frozen, *family.denoisers) if part not in family.parts.replaced]
    used += [] if family.encoders else [""]  # the first DDPMs keep their weights at the top
    return [file for part in used for file in sorted(Path(root.path, part).glob("*.safetensors"))]


def data(job: Job) -> str:
    try:
        job, family = prepare.identify(job)
    except (JobError, RunError):  # the model's check reports that, and the data can be read without one
        job, family = job.replace({"model.path": NO_MODEL}), None
    config = config_of(job, keep_index=False)
    if family:
        prepare.check_data(job, family, config.listing)
    rows = list(itertools.islice(Inspection(config, in_full=True, in_threads=False), _SAMPLES))
    unusable = [row for row in rows if row["skipped"] and row["skipped"] != FILTERED]
    example = f" ({unusable[0]['id']}: {unusable[0]['skipped']})" if unusable else ""
    if len(unusable) == len(rows) or len(unusable) > max(SKIPS_ALWAYS_ALLOWED, job.data.max_skipped * len(rows)):
        found = f"{len(unusable)} of the first {len(rows)} samples cannot be used{example}"
        raise Failed(f"{found}. 'orchestrator inspect' lists all.")
    datasets = config.listing.datasets
    listed = count(sum(one.samples for one in datasets), "sample")
    listed = listed if all(one.counted for one in datasets) else f"about {listed}"
    formats = ", ".join(sorted({one.format for one in datasets}))
    return f"{listed} ({formats}). Of the first {len(rows)}, {len(rows) - len(unusable)} can be used{example}."


def output(job: Job) -> str:
    folder, remarks = prepare.output_of(job, fresh=False), list[str]()
    found = [f"{folder} can be written{_try_writing(folder.location, 'output')}."]
    if job.cache.enabled and job.cache.path:
        cache = Location.parse(job.cache.path, retry_seconds=5).lasting
        found.append(f"{cache} can be written{_try_writing(cache, 'cache.path')}.")
    if folder.is_run() and (folder.checkpoints.steps() or folder.model.exists()):
        with shown_by(remarks.append):
            step = prepare.prepare(job, folder).cursor.step
        found.append(f"The run there carries on from step {step}.")
    return " ".join([*found, *remarks, *fallback_remarks(folder)])


def _try_writing(location: Location, key: str) -> str:
    """Write a file there, or in the nearest folder above that exists, and remove it. Returns a note on the room."""
    try:
        if not location.is_local:
            (probe := location / f".doctor-{uuid.uuid4().hex}").write(b"")
            probe.remove()
            return ""
        nearest = next(one for one in (Path(location.path), *Path(location.path).parents) if os.path.lexists(one))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        raise Failed(f"Cannot write to {location}: {error.strerror or error}. Choose another {key}.") from None
    if (free := free_bytes(location)) < _LEAST_FREE_BYTES:
        raise Failed(f"{location} has only {size(free)} free. Make room, or choose another {key}.")
    return f", with {size(free)} free"
