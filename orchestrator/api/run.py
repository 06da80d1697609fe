"""A run as its user sees it, finished or not."""

import itertools
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from PIL import Image

from orchestrator import registry
from orchestrator.api import targets
from orchestrator.driver import base_model
from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.job.schema import MAX_GRID_IMAGES
from orchestrator.lazy import diffusers, torch
from orchestrator.models import catalog, export, sampling
from orchestrator.models.family import Family
from orchestrator.models.method import method_of
from orchestrator.runfolder import JsonObject, RunFolder, recovery
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.model import on_disk
from orchestrator.runfolder.stored import Damaged, Summary
from orchestrator.seeding import seed_for
from orchestrator.sources.images import conditioning
from orchestrator.storage import Location


def _weights_seed(job: Job) -> int:
    """That of training. A model from scratch may have random weights that never train, and that no checkpoint has."""
    return seed_for(job.train.seed, "weights")


class Run:
    """A run folder. `orchestrator.train` returns one, and `Run(path)` opens any other."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        location = Location.parse(path)
        self._folder = RunFolder(location if RunFolder(location).is_run() else location.lasting)
        if not self._folder.is_run():
            raise JobError(f"{self._folder} is not a run folder. Give the folder that a job's output names.")
        self.path = str(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def job(self) -> Job:
        """Every setting, resolved."""
        return self._folder.read_job()

    @property
    def summary(self) -> JsonObject:
        """summary.json. Empty while the run trains, after it was killed, and if the file is damaged."""
        return self._folder.read_summary() or {}

    @property
    def live(self) -> JsonObject:
        """While the run trains, the summary so far, with a diagnosis of the last half minute."""
        return self._folder.read_live(Summary) or {}

    @property
    def warnings(self) -> list[str]:
        """What the run said that its user must know, though it went on."""
        return (self.summary or self.live).get("warnings", [])

    @property
    def metrics(self) -> list[JsonObject]:
        return read_lines(self._folder.metrics)

    @property
    def skipped(self) -> list[JsonObject]:
        return read_lines(self._folder.skipped)

    @property
    def saved_steps(self) -> list[int]:
        """The steps that have a snapshot or a checkpoint."""
        return recovery.saved_steps(self._folder)

    def grid(self, step: int | None = None) -> Image.Image:
        """The samples of a validation, by default the latest. A notebook shows it."""
        steps = self._folder.grid_steps()
        if not steps:
            raise JobError(f"{self.path} has no samples yet. Set validation.prompts or images, or call sample().")
        if step is not None and step not in steps:
            raise JobError(f"{self.path} has no samples of step {step}. Choose one of {', '.join(map(str, steps))}.")
        try:
            return self._folder.read_grid(steps[-1] if step is None else step)
        except Damaged as error:
            raise JobError(f"{error} Choose another step, or call sample().") from None

    def report(self, to: str | os.PathLike[str] | None = None) -> str:
        """Write report.html, in the run folder or at `to`, and return its path. Only a report is overwritten."""
        from orchestrator.report.page import page

        target = self._folder.report if to is None else Location.parse(to).lasting
        if not (self._folder.job.exists() or self._folder.metrics.exists()):
            raise JobError(f"{self.path} has not begun yet. Try again when it has.")
        try:
            if to is not None and target.exists():
                target = target if target.stat() else target / "report.html"
                if target.exists() and b": run report</title>" not in target.read(0, 4096):
                    raise JobError(f"{target} exists, and is no report. Choose another file.")
            target.write(page(self._folder).encode())
        except OSError as error:
            raise targets.unwritable(target, error, "another file with --to") from None
        return str(target)

    def _repr_html_(self) -> str:
        from orchestrator.report.templates import render

        summary = self.summary or self.live
        lines = [f"Step {summary['steps']}, at {summary['samples_per_second']:.1f} images/s"] if summary else []
        lines += [f"Warning: {warning}" for warning in summary.get("warnings", ())]
        lines += [summary[key] for key in ("advice", "error") if key in summary]
        return render("card", path=self.path, status=summary.get("status", "starting"), done=None, lines=lines)

    def pipeline(self, step: int | None = None, *, ema: bool = True) -> "diffusers.DiffusionPipeline":
        """The diffusers pipeline of one of `saved_steps`, of the exported model, or else of the newest checkpoint.

        `ema` chooses the moving average, where the run kept one. On a machine with a GPU it is in bf16, and quantised
        if the run was, so that it fits the card that trained it.
        """
        return self._pipeline(self.job, step, ema, step is None and ema and recovery.has_model(self._folder))

    def _pipeline(self, job: Job, step: int | None, ema: bool, exported: bool) -> "diffusers.DiffusionPipeline":
        from orchestrator.models import trainable

        folder, model = self._folder, job.model
        cuda = torch.cuda.is_available()
        model = model if cuda else model.model_copy(update={"quantize": "none"})

        def precision_of(family: Family) -> torch.dtype:
            halves = family.captioned and cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if halves else torch.float32

        if exported and (folder.model / "model_index.json").exists():  # it opens even when its base is gone
            with on_disk(folder) as path:
                family = self._family(job, exported)
                return family.pipeline_class().from_pretrained(path, dtype=precision_of(family))
        family = self._family(job)
        model = method_of(family, model).starting_from(folder.model.uri) if exported else model
        precision = precision_of(family)
        weights = {} if exported else self._weights(step, ema)
        trained = trainable.load(family, model, precision, _weights_seed(job), restored=set(weights))
        if not exported:
            export.assign(trainable.trainable_parameters(trained), weights)
        encoders = {name: family.load_encoder(name, precision) for name in family.encoders}
        return trained.eval().to(precision).pipeline(encoders)

    def export(
        self,
        to: str | os.PathLike[str],
        format: str = "diffusers",
        *,
        step: int | None = None,
        ema: bool = True,
        dtype: str | None = None,
    ) -> Path | str:
        """Write one of `saved_steps`, by default the newest, to a path that is free, on a disk or in object storage.

        `diffusers` is a folder like `model/`, `merged` a whole pipeline, and `kohya` one .safetensors file.
        `dtype` is `fp32`, `bf16` or `fp16`. Without it what has changed is in fp32, and the rest as in the base.
        Returns where it is: a `Path`, or an address.
        """
        job, target, is_file = self.job, targets.parse(to), format == "kohya"
        method = registry.load(registry.METHODS[job.model.method])
        if format not in (formats := method.export_formats):
            raise JobError(f"A run of model.method={job.model.method} exports as {' or '.join(formats)}, not {format}.")
        if dtype not in (None, *export.DTYPES):
            raise JobError(f"An export's dtype cannot be {dtype!r}. Choose one of {', '.join(export.DTYPES)}.")
        if is_file and Path(target.name).suffix != ".safetensors":
            target /= f"{self._folder.location.name}.safetensors"
        targets.check_export(target, is_file)

        from orchestrator.models.io import precisions
        from orchestrator.training import state_dict

        catalog.quiet_libraries()
        exporter, saved = method_of(self._family(job), job.model), recovery.weights(self._folder, step, ema)
        exporter.export_dtype, exporter.seed = precisions.DTYPES[dtype] if dtype else None, _weights_seed(job)
        by_range = job.train.shard and not method.freezes_base  # such a file need not fit this node's disk
        with (
            nullcontext(state_dict.read_lazily(*saved)) if by_range else state_dict.opened(*saved) as weights,
            targets.new_export(target, export.KOHYA_FILE if is_file else None) as folder,
        ):
            exporter.export(
                weights if by_range else exporter.for_export(weights), format, job.data.resolutions[0], folder
            )
            if exporter.export_dtype:
                precisions.convert(folder, exporter.export_dtype)
        return targets.as_result(target)

    def _weights(self, step: int | None, ema: bool) -> "dict[str, torch.Tensor]":
        from orchestrator.training import state_dict

        return state_dict.read(*recovery.weights(self._folder, step, ema))

    def _family(self, job: Job, exported: bool = False) -> Family:
        """A whole exported model stands alone, so it opens even when its base is gone."""
        if exported and (self._folder.model / "model_index.json").exists():
            return catalog.identify(Model(path=self._folder.model.uri))
        try:
            return base_model.family_of(self._folder, job)
        except JobError as error:
            raise JobError(f"{error} The run's settings are in {self._folder.job}.") from None

    def sample(
        self,
        to: str | os.PathLike[str],
        prompts: Sequence[str] = (),
        *,
        count: int = 4,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        step: int | None = None,
        controls: Sequence[str] = (),
    ) -> list[Path | str]:
        """Write `count` images for each prompt and a grid of them into the folder `to`, overwriting nothing.

        Returns where they are: `Path`s, or in object storage their addresses.
        """
        job, exported = self.job, step is None and recovery.has_model(self._folder)
        family = self._family(job, exported)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and not family.captioned:
            raise JobError(f"{family.title} takes no prompt. Leave it out.")
        controls = controls or (() if prompts else job.validation.controls)
        if not (prompts := prompts or (job.validation.prompts if family.captioned else [""])):
            raise JobError(f"{family.title} needs a prompt. Give one with --prompt.")
        if len(controls) != (len(prompts) if family.control else 0):
            raise JobError("Give one --control for each prompt of a ControlNet, and none for other models.")
        if not 0 < count * len(prompts) <= MAX_GRID_IMAGES:
            raise JobError(f"That would be {count * len(prompts):,} images. Ask for between 1 and {MAX_GRID_IMAGES:,}.")
        side, kind = job.data.resolutions[0], job.data.sets[0].conditioning
        hints = [conditioning.for_sampling(path, side, kind) for path in controls]
        targets.prepare_folder(folder := targets.parse(to))

        catalog.quiet_libraries()
        from orchestrator.models.placed_pipeline import run_on
        from orchestrator.planning.empty import can_offload

        pipeline = self._pipeline(job, step, True, exported)
        wanted = [
            sampling.SampleRequest(prompt, seed_for(seed, "sample", number), hint)
            for prompt, hint in itertools.zip_longest(prompts, hints)
            for number in range(count)
        ]
        steps = steps or job.validation.inference_steps
        guidance = float(job.validation.guidance_scale) if guidance is None else guidance
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        draw = partial(sampling.generate, family, pipeline, wanted, side, steps, guidance)
        drawn = run_on(device, family, pipeline, draw, partial(can_offload, family, job, torch.float32))
        paths = targets.add_images(folder, "sample", map(sampling.png, drawn))
        return paths + targets.add_images(folder, "grid", [sampling.png(sampling.grid(drawn, min(count, 8)))])
