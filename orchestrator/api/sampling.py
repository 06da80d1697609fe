"""`Run.sample`: the pictures or videos of one step with their grid, or those of several with their sheet."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.api import pipelines, sample_options, targets
from orchestrator.api.sheet import Sheet
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.prompt import Prompt
from orchestrator.lazy import torch
from orchestrator.logs import log
from orchestrator.models import catalog, export, sampling
from orchestrator.models.family import Family
from orchestrator.models.mp4 import Video
from orchestrator.models.sampling import Drawn, SampleRequest
from orchestrator.models.types import Inputs, Module, Pipeline
from orchestrator.runfolder import RunFolder, recovery
from orchestrator.runfolder.recovery import Weights
from orchestrator.storage import Location

Steps = int | str | Sequence[int] | None
Written = list[Path | str]
Swap = Callable[[Inputs | None], None]


def sample(
    folder: RunFolder,
    to: str | os.PathLike[str],
    prompts: sample_options.Prompts,
    options: Mapping[str, Any],
    controls: Sequence[str],
    count: int,
    step: Steps,
) -> Written:
    job, step = folder.read_job(), _parsed(step)
    prompts = [prompts] if isinstance(prompts, str | Mapping | Prompt) else list(prompts)
    wanted = sample_options.pictures(job, prompts, options)
    exported = step is None and recovery.has_model(folder)
    is_scaled = job.model.method == "lora" and any(one.get("lora_strength", 1) != 1 for one in wanted)
    whole = exported and not is_scaled and pipelines.has_whole_pipeline(folder)
    family = pipelines.family_of(folder, job, whole)
    if prompts and not family.captioned:
        raise JobError(f"{family.title} takes no prompt. Leave it out.")
    if family.captioned and not (prompts or job.validation.prompts):
        raise JobError(f"{family.title} needs a prompt. Give one with --prompt.")
    controls = controls or (() if prompts else job.validation.controls)
    seed = 0 if isinstance(options["seed"], list | tuple) else options["seed"]
    requests = sample_options.requests(job, family, wanted, controls, count, seed)
    if count > 1 and any(one.is_video for one in requests):
        log.info(f"Each prompt gets {count:,} videos, one after another. For a first look, give --count 1.")
    targets.prepare_folder(target := targets.parse(to))
    if not isinstance(step, int | None):
        return _sheet(folder, job, family, requests, step, target)

    saved = None if exported or step == 0 else recovery.weights(folder, step, ema=True)
    catalog.quiet_libraries()
    if step == 0:
        pipeline = _base(job, family)
    else:
        pipeline = pipelines.whole(folder, family) if whole else pipelines.on_base(folder, job, family, saved)
    if exported:
        step = (folder.read_summary(quiet=True) or {}).get("steps")
    elif saved:
        step = saved.checkpoint.cursor.step
    drawn, paths, noted = list[Drawn](), Written(), "base" if step == 0 else step
    _on_device(job, family, pipeline, partial(_draw, family, pipeline, requests, noted, target, "sample", drawn, paths))
    return paths + targets.add_images(target, "grid", [sampling.png(sampling.grid(drawn, min(count, 8)))])


def _base(job: Job, family: Family) -> Pipeline:
    model = pipelines.built(job, family, job.model)
    _swapper(job, model)(None)
    return pipelines.around(model)


def _swapper(job: Job, model: Module) -> Swap:
    """A function that puts weights into the model. Given None, it leaves only the base."""
    from orchestrator.models.methods import lora_layers
    from orchestrator.models.trainable import trainable_parameters

    parameters = trainable_parameters(model)  # now, since drawing freezes them

    def swap(weights: Inputs | None) -> None:
        if weights:
            export.assign(parameters, weights)
        elif job.model.method == "controlnet":  # with all its weights at zero, it adds nothing
            for parameter in parameters.values():
                parameter.data.zero_()
        if job.model.method == "lora":
            lora_layers.set_strength([model], 1 if weights else 0)

    return swap


def _parsed(step: Steps) -> Steps:
    """Text becomes a step or a list of them, unless it is `all`."""
    if not isinstance(step, str) or step == "all":
        return step
    try:
        steps = [int(one) for one in step.removesuffix(",").split(",")]
    except ValueError:
        raise JobError(f"--step is {step!r}. Give a step, a list such as 500,1000, or all.") from None
    return steps if "," in step else steps[0]


def _sheet(
    folder: RunFolder,
    job: Job,
    family: Family,
    requests: list[SampleRequest],
    wanted: str | Sequence[int],
    to: Location,
) -> Written:
    """Of the base and each step. With `all`, a step that is damaged, or that training deletes, is left out."""
    steps = recovery.saved_steps(folder) if isinstance(wanted, str) else sorted(set(wanted) - {0})
    sheet, written = Sheet(requests, 1 + len(steps)), Written()

    def unless_lost(step: int, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except (JobError, FileNotFoundError) as error:
            if wanted != "all":
                raise
            log.warning(f"The sheet leaves out step {step}. {error}")
            return None

    saved: dict[int, Weights] = {
        step: found for step in steps if (found := unless_lost(step, partial(recovery.weights, folder, step, True)))
    }
    if not saved:
        remedy = "Train it first, with train.snapshot_every" if wanted == "all" else "Name a step after 0"
        raise JobError(f"{folder} has no such snapshot or checkpoint to compare with the base. {remedy}.")
    kind = "videos" if all(one.is_video for one in requests) else "samples" if sheet.is_video else "pictures"
    log.info(f"Drawing {len(requests) * (1 + len(saved)):,} {kind}, of the base and {len(saved):,} saved steps.")
    catalog.quiet_libraries()
    from orchestrator.training import state_dict

    names, left, drawn = set(state_dict.read_lazily(*saved[max(saved)])), [0, *saved], list[Drawn]()

    def swap_in(step: int, swap: Swap) -> bool:
        if step and (weights := unless_lost(step, partial(pipelines.read, saved[step]))):
            swap(weights)
            return True
        if not step:
            swap(None)
        return not step

    def draw_from_one_loading() -> None:
        model = pipelines.built(job, family, job.model, names)
        swap, pipeline = _swapper(job, model), pipelines.around(model)
        loaded = None

        def draw() -> None:
            """After a lack of memory it is called again, and goes on from where it was."""
            nonlocal loaded
            while left:
                if loaded != (step := left[0]):
                    if any(one._forward_pre_hooks for one in model.modules()):
                        return  # an offloaded block runs on a copy of its weights, which a swap would not reach
                    if not swap_in(step, swap):
                        left.pop(0)
                        continue
                    loaded = step
                stem = f"step-{step:08d}" if step else "base"
                _draw(family, pipeline, requests, step or "base", to, stem, drawn, written)
                sheet.add(f"step {step}" if step else "base", drawn)
                drawn.clear()
                left.pop(0)

        if swap_in(left[0], swap):
            loaded = left[0]
            _on_device(job, family, pipeline, draw)
        else:
            left.pop(0)

    while left:
        draw_from_one_loading()
        gc.collect()  # the offloading's hooks are cycles, and the next model needs the room
    if sheet.is_video:
        return written + targets.add_images(to, "sheet", [sheet.video()], "mp4")
    return written + targets.add_images(to, "sheet", [sampling.png(sheet.image())])


def _on_device(job: Job, family: Family, pipeline: Pipeline, work: Callable[[], Any]) -> Any:
    from orchestrator.models.placed_pipeline import run_on
    from orchestrator.planning.empty import can_offload

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return run_on(device, family, pipeline, work, partial(can_offload, family, job, torch.float32))


def _draw(
    family: Family,
    pipeline: Pipeline,
    requests: Sequence[SampleRequest],
    step: int | str | None,
    to: Location,
    stem: str,
    drawn: list[Drawn],
    written: Written,
) -> None:
    """Those that `drawn` lacks. A video takes minutes, so each is written before the next is drawn."""
    while left := requests[len(drawn) :]:
        some = left[:1] if family.frame_multiple else left
        if some[0].is_video:
            log.info(f"Drawing video {len(drawn) + 1:,} of {len(requests):,}, with {some[0].frames:,} frames.")
        new = sampling.generate(family, pipeline, some, step)
        if isinstance(video := new[0], Video):
            written += targets.add_images(to, stem, [video.content], "mp4")
        else:
            notes = (request.settings | {"step": step} for request in some)
            written += targets.add_images(to, stem, map(sampling.png, map(sampling.poster, new), notes))
        drawn += new
