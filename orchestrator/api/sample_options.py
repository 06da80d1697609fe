"""The arguments of `Run.sample`, checked against the run, and turned into the pictures to draw."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.errors import JobError, missing_extra
from orchestrator.job import Job
from orchestrator.job.prompt import Prompt
from orchestrator.job.schema import MAX_GRID_IMAGES
from orchestrator.logs import log
from orchestrator.models import mp4
from orchestrator.models.family import Family
from orchestrator.models.sampling import SampleRequest
from orchestrator.seeding import seed_for
from orchestrator.training import sample_requests
from orchestrator.training.sample_requests import Settings

Prompts = str | Mapping[str, Any] | Prompt | Sequence[str | Mapping[str, Any] | Prompt]


def pictures(job: Job, prompts: Prompts, options: Mapping[str, Any]) -> list[Settings]:
    """A setting is that of the call's mapping, or else of `options`, of the job's prompt, or of its section.

    `options` has a prompt's keys, each with None, one value, or a list of one value or of one for each prompt.
    The value of `references` may itself be a list.
    """
    _refuse_undecoded([prompts, options])
    called = _checked(job, prompts)
    inherited = job.replace({"validation.prompts": [""] * len(called)}) if called else job
    found: list[Settings] = list(inherited.validation.pictures)
    seed = options["seed"]
    if not isinstance(seed, list | tuple):  # seeds are derived from it, in place of the job's unless it is the default
        found = [{key: one for key, one in picture.items() if key != "seed" or not seed} for picture in found]
        options = {**options, "seed": None}
    options = {**options, "references": _lists(options.get("references"))}
    each = {key: _for_each(key, value, len(found)) for key, value in options.items() if value is not None}
    rows = [{key: values[at] for key, values in each.items()} for at in range(len(found))]
    given = _checked(job, [row | {"prompt": one["prompt"]} for row, one in zip(rows, found, strict=True)])
    return [{**one, **over, **own} for one, over, own in zip(found, given, called or given, strict=True)]


def requests(
    job: Job, family: Family, wanted: Sequence[Settings], controls: Sequence[str], count: int, seed: int
) -> list[SampleRequest]:
    if len(controls) != (len(wanted) if family.control else 0):
        raise JobError("Give one --control for each prompt of a ControlNet, and none for other models.")
    if not 0 < count * len(wanted) <= MAX_GRID_IMAGES:
        raise JobError(f"That would be {count * len(wanted):,} images. Ask for between 1 and {MAX_GRID_IMAGES:,}.")
    for refusal in sample_requests.refusals(job, family, wanted, count):
        raise JobError(refusal)
    for number, key, reason in sample_requests.ignored(family, wanted):
        log.warning(f"{key} has no effect{f' on prompt {number + 1}' if wanted[1:] else ''}: {reason}.")
    built = sample_requests.build(job, family, wanted, controls, count, lambda _, at: seed_for(seed, "sample", at))
    if any(one.is_video for one in built) and not mp4.is_available():
        raise JobError(missing_extra("Drawing a video", "video"))
    return built


def _lists(references: Any) -> list[object] | None:
    """One list of references for all prompts, or one for each."""
    if references is None:
        return None
    items = [references] if isinstance(references, str | os.PathLike) else list(references)
    return items if any(isinstance(one, list | tuple) for one in items) else [items]


def _refuse_undecoded(given: object) -> None:
    """Python keeps an argument's bytes that are not UTF-8 as surrogates, which no tokenizer takes."""
    if isinstance(given, Prompt):
        given = given.given()
    if isinstance(given, Mapping | list | tuple):
        for one in given.values() if isinstance(given, Mapping) else given:
            _refuse_undecoded(one)
    elif isinstance(given, str) and (found := re.search("[\ud800-\udfff]", given)):
        cause = f"{given[:100]!a} is not valid text: character {found.start() + 1} was not decoded"
        raise JobError(f"{cause}. Give it in UTF-8, and check the encoding of the terminal or file that it came from.")


def _for_each(key: str, value: object, prompts: int) -> Sequence[object]:
    is_pair = key == "size" and isinstance(value, list | tuple) and [type(one) for one in value] == [int, int]
    values = value if isinstance(value, list | tuple) and not is_pair else [value]
    if len(values) not in (1, prompts):
        cause = f"--{key.replace('_', '-')} is given {len(values)} times for {prompts} prompt{'s' * (prompts > 1)}"
        raise JobError(f"{cause}. Give it once for all, or once for each.")
    return [*values] * (prompts // len(values))


def _checked(job: Job, prompts: object) -> list[Settings]:
    """By the job's own rules."""
    try:
        checked = job.replace({"validation.prompts": prompts}).validation.prompts
    except JobError as error:
        raise JobError(str(error).replace("validation.prompts.", "").replace("validation.", "")) from None
    return [{"prompt": one} if isinstance(one, str) else one.given() for one in checked]
