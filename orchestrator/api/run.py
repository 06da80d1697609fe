"""A run as its user sees it, finished or not."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from PIL import Image

from orchestrator import registry
from orchestrator.api import pipelines, sampling, targets
from orchestrator.api.sample_options import Prompts
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.lazy import diffusers
from orchestrator.logs import log
from orchestrator.models import catalog, export
from orchestrator.models.method import method_of
from orchestrator.runfolder import JsonObject, RunFolder, pictures, recovery
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.stored import Damaged, Summary
from orchestrator.storage import Location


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
        """The samples of a validation, by default the latest, with a row of frames for a video. A notebook shows it."""
        try:
            return self._folder.read_grid(self._validated(step))
        except Damaged as error:
            raise JobError(f"{error} Choose another step, or call sample().") from None

    def videos(self, step: int | None = None) -> list[Path | str]:
        """The MP4s of a validation, by default the latest: `Path`s, or in object storage their addresses."""
        try:
            listed = pictures.read(self._folder, step := self._validated(step))
        except Damaged as error:
            raise JobError(f"{error} Choose another step, or call sample().") from None
        return [targets.as_result(pictures.location(self._folder, step) / one.file) for one in listed if one.fps]

    def _validated(self, step: int | None) -> int:
        steps = self._folder.grid_steps()
        if not steps:
            raise JobError(f"{self.path} has no samples yet. Set validation.prompts or images, or call sample().")
        if step is not None and step not in steps:
            raise JobError(f"{self.path} has no samples of step {step}. Choose one of {', '.join(map(str, steps))}.")
        return steps[-1] if step is None else step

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
            target.write(page(self._folder, is_copy=target != self._folder.report).encode())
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
        folder, job = self._folder, self.job
        exported = step is None and ema and recovery.has_model(folder)
        whole = exported and pipelines.has_whole_pipeline(folder)
        family = pipelines.family_of(folder, job, whole)
        if whole:
            return pipelines.whole(folder, family)
        return pipelines.on_base(folder, job, family, None if exported else recovery.weights(folder, step, ema))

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
        Returns where it is: a `Path`, or an address. Two experts are two `kohya` files, whose names end in
        `_high_noise` and `_low_noise`, and then it returns their folder.
        """
        job, target, is_file = self.job, targets.parse(to), format == "kohya"
        method = registry.load(registry.METHODS[job.model.method])
        if format not in (formats := method.export_formats):
            cause = f"A run of model.method={job.model.method} exports as {' or '.join(formats)}, not {format}."
            raise JobError(cause + " The file for ComfyUI and A1111 is kohya." * ("kohya" in formats))
        if dtype not in (None, *export.DTYPES):
            raise JobError(f"An export's dtype cannot be {dtype!r}. Choose one of {', '.join(export.DTYPES)}.")
        if is_file and (in_folder := Path(target.name).suffix != ".safetensors"):
            target /= f"{self._folder.location.name}.safetensors"
        if not is_file:  # before the slow imports
            targets.check_export(target, is_file)

        from orchestrator.models.io import precisions
        from orchestrator.training import state_dict

        catalog.quiet_libraries()
        exporter = method_of(pipelines.family_of(self._folder, job), job.model)
        places: dict[Location, str | None] = {target: None}
        if is_file:
            files = exporter.kohya_files()
            stem, marked = target.name.removesuffix(".safetensors"), in_folder or len(files) > 1
            places = {target.parent / f"{stem}{mark * marked}.safetensors": name for mark, name in files.items()}
            for place in places:
                targets.check_export(place, is_file)
        saved = recovery.weights(self._folder, step, ema)
        exporter.export_dtype, exporter.seed = precisions.DTYPES[dtype] if dtype else None, pipelines.weights_seed(job)
        by_range = job.train.shard and not method.freezes_base  # such a file need not fit this node's disk
        with nullcontext(state_dict.read_lazily(*saved)) if by_range else state_dict.opened(*saved) as weights:
            given = weights if by_range else exporter.for_export(weights)
            for place, file in places.items():
                with targets.new_export(place, file) as folder:
                    exporter.export(given, format, job.data.resolutions[0], folder)
                    if exporter.export_dtype:
                        precisions.convert(folder, exporter.export_dtype)
        if len(places) > 1:
            log.info(f"Wrote {' and '.join(place.name for place in places)}, one for each expert.")
        return targets.as_result(target.parent if len(places) > 1 else next(iter(places)))

    def sample(
        self,
        to: str | os.PathLike[str],
        prompts: Prompts = (),
        *,
        count: int = 4,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | Sequence[int] = 0,
        step: int | str | Sequence[int] | None = None,
        controls: Sequence[str] = (),
        negative_prompt: str | Sequence[str] | None = None,
        size: str | tuple[int, int] | Sequence[str | tuple[int, int]] | None = None,
        lora_strength: float | Sequence[float] | None = None,
        true_cfg_scale: float | None = None,
        references: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        frames: int | Sequence[int] | None = None,
    ) -> list[Path | str]:
        """Write `count` images for each prompt and a grid of them into the folder `to`, overwriting nothing.

        A prompt is text or a mapping, as in `validation.prompts`, which are the default. `negative_prompt`, `size` and
        `lora_strength` are one value for all prompts, or a list with one for each. Seeds in a list or a mapping are
        torch's own; from a plain `seed` they are derived. With `step="all"` or a list of steps, the images are of the
        base and of each step, and a labelled sheet takes the grid's place. `references` are an edit model's pictures:
        one or a list for all prompts, or a list of lists with one for each.

        A video model writes MP4s, a grid of some of their frames, and a sheet that is an MP4 too. `frames` is given as
        `size` is, and 1 draws a picture. A reference is a video's first frame.

        Returns where they are, with the grid or sheet last: `Path`s, or in object storage their addresses.
        """
        options: dict[str, object] = {"inference_steps": steps or None, "guidance_scale": guidance, "seed": seed}
        options |= {"negative_prompt": negative_prompt, "true_cfg_scale": true_cfg_scale}
        options |= {"size": size, "lora_strength": lora_strength, "references": references, "frames": frames}
        return sampling.sample(self._folder, to, prompts, options, controls, count, step)
