"""A run as its user sees it, finished or not."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.models import catalog, pictures
from orchestrator.models.family import Family
from orchestrator.runfolder import Checkpoint, Checkpoints, RunFolder
from orchestrator.runfolder.journal import read_lines
from orchestrator.schedule.chance import seed_for
from orchestrator.storage import Location, uploads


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
    def summary(self) -> dict[str, Any]:
        """summary.json. Empty while the run trains, and after it was killed."""
        return self._folder.read_summary() or {}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self._folder.metrics)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        return read_lines(self._folder.skipped)

    @property
    def saved_steps(self) -> list[int]:
        """The steps that have a snapshot or a checkpoint."""
        return sorted({*self._folder.snapshots.steps(), *self._folder.checkpoints.steps()})

    def pipeline(self, step: int | None = None) -> Any:
        """The diffusers pipeline of one of `saved_steps`, of the exported model, or else of the newest checkpoint."""
        import torch

        from orchestrator.models import denoisers
        from orchestrator.training.state import restore_weights

        job, folder = self.job, self._folder
        if self._exported and step is None:
            with folder.model_on_disk() as path:
                return self._family(job).load_export(path)
        family, saved = catalog.identify(job.model), self._saved(step)
        denoiser = denoisers.load(family, job.model, torch.float32, seed=0)
        restore_weights(denoisers.trainable(denoiser), *saved)
        return family.pipeline(
            denoiser.eval(), {name: family.load_encoder(name, torch.float32) for name in family.encoders}
        )

    def _saved(self, step: int | None) -> tuple[Checkpoints, Checkpoint]:
        folder = self._folder
        if step is None:
            if checkpoint := folder.checkpoints.newest(lambda message: None):
                return folder.checkpoints, checkpoint
            raise JobError(f"{folder} has neither a model nor a checkpoint yet. Train it first.")
        for kept in (folder.snapshots, folder.checkpoints):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                return kept, kept.verified(step)
        others = ", ".join(str(one) for one in self.saved_steps if one != step) or "none"
        raise JobError(f"{folder} has no whole snapshot or checkpoint of step {step}. Its other steps are: {others}.")

    @property
    def _exported(self) -> bool:
        return self.summary.get("status") == "finished" and self._folder.model.exists()

    def _family(self, job: Job) -> Family:
        """A whole exported model stands alone, so it opens even when its base is gone."""
        if self._exported and (self._folder.model / "model_index.json").exists():
            return catalog.identify(Model(path=self._folder.model.uri))
        return catalog.identify(job.model)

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
    ) -> list[Path]:
        """Write `count` pictures for each prompt and a grid of them into the folder `to`, overwriting nothing."""
        job = self.job
        family = self._family(job)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and not family.captioned:
            raise JobError(f"{family.title} takes no prompt. Leave it out.")
        if not (prompts := prompts or (job.validation.prompts if family.captioned else [""])):
            raise JobError(f"{family.title} needs a prompt. Give one with --prompt.")
        folder = Path(uploads.lasting(os.path.abspath(os.path.expanduser(to))))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JobError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from None

        import torch

        catalog.quiet_libraries()
        pipeline = self.pipeline(step).to("cuda" if torch.cuda.is_available() else "cpu")
        wanted = [(prompt, seed_for(seed, "sample", number)) for prompt in prompts for number in range(count)]
        steps = steps or job.validation.inference_steps
        guidance = job.validation.guidance_scale if guidance is None else guidance
        drawn = pictures.generate(family, pipeline, wanted, job.data.resolutions[0], steps, guidance)
        paths = [_unused(folder, "sample", picture) for picture in drawn]
        return [*paths, _unused(folder, "grid", pictures.grid(drawn, min(count, 8)))]


def _unused(folder: Path, stem: str, picture: Any) -> Path:
    """Save under the first free name, so that nothing is overwritten."""
    path = next(path for number in itertools.count() if not (path := folder / f"{stem}-{number:03d}.png").exists())
    path.write_bytes(pictures.png(picture))
    return path
