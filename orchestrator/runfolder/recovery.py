"""Which of a run's saved steps to go by when some are damaged, and what to tell the user."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.runfolder import model
from orchestrator.runfolder.checkpoints import AVERAGE, WEIGHTS, Checkpoint, Checkpoints
from orchestrator.runfolder.folder import RunFolder
from orchestrator.runfolder.stored import Damaged

_STARTS_FROM = {"lora": "model.lora.init", "controlnet": "model.controlnet_init"}


class Weights(NamedTuple):
    """A file that matches its checksum."""

    saved: Checkpoints
    checkpoint: Checkpoint
    name: str


def resume_point(folder: RunFolder) -> Checkpoint | None:
    """None if the run begins at step 0. It never does so over a model, or over checkpoints that could be restored."""
    try:
        checkpoint = folder.checkpoints.newest()
    except Damaged as error:
        raise JobError(f"{error} {_without_checkpoints(folder)}") from None
    if checkpoint is None and folder.model.exists():
        begun = folder.checkpoints.steps(complete=False)
        missing = folder.checkpoints.location(begun[-1]) / "manifest.json" if begun else folder.location / "checkpoints"
        raise JobError(
            f"{folder} has a model, but no checkpoint to carry on from. Restore {missing} from a copy. "
            f"{_without_checkpoints(folder)}"
        )
    step = checkpoint.cursor.step if checkpoint else 0
    if (finished := _finished_step(folder, quiet=True)) > step and finished not in folder.checkpoints.steps():
        manifest = folder.checkpoints.location(finished) / "manifest.json"
        log.warning(f"{manifest} is missing, so the steps after step {step} are trained again.")
    return checkpoint


def _without_checkpoints(folder: RunFolder) -> str:
    """The way on that keeps most of the training."""
    key = "model.path"
    with suppress(JobError):
        key = _STARTS_FROM.get(folder.read_job().model.method, key)
    start = "of a job with another output, whose optimiser and step count begin anew"
    if folder.model.exists() and not model.damage(folder):
        return f"Or, to keep the trained weights, give {folder.model} as {key} {start}."
    for step in reversed(saved_steps(folder)):
        with suppress(Damaged):
            _whole_weights(folder, step, ema=True)
            export = f"orchestrator export {folder} --step {step} --to NEW"
            return f"Or, to keep the weights of step {step}, run '{export}', and give NEW as {key} {start}."
    return "Without a copy its trained steps are lost: --fresh begins again at step 0, in a folder beside this one."


def has_finished(folder: RunFolder, step: int) -> bool:
    """Whether the run ended at this step, and its summary and its model are whole."""
    if _finished_step(folder) != step:
        return False
    folder.mend_job()  # no launch follows that would write it
    if damage := model.damage(folder):
        log.warning(f"{damage} It is exported again from the checkpoint of step {step}.")
    return not damage


def has_model(folder: RunFolder) -> bool:
    """Whether `model/` is the run's newest result, and whole."""
    others = saved_steps(folder)
    if not (_finished_step(folder) or (not others and folder.model.exists())):
        return False
    if (damage := model.damage(folder)) and not others:
        raise JobError(
            f"{damage} The run has no checkpoint to export it from, so restore it from a copy. "
            f"If you changed it on purpose, delete {folder.model_manifest}."
        )
    if damage:
        log.warning(f"{damage} The checkpoint is used instead. The run's train command exports the model again.")
    return not damage


def saved_steps(folder: RunFolder) -> list[int]:
    return sorted({*folder.snapshots.steps(), *folder.checkpoints.steps()})


def weights(folder: RunFolder, step: int | None, ema: bool) -> Weights:
    """Of a step, by default the newest. An older step never stands in for one that is damaged."""
    newest = step is None
    if step is None:
        # Snapshots beyond the checkpoints are from before the run went back.
        step = max([*(folder.checkpoints.steps() or folder.snapshots.steps()), _finished_step(folder)])
    begun = folder.checkpoints.steps(complete=False)
    if newest and not step:
        if begun:
            manifest = folder.checkpoints.location(begun[-1]) / "manifest.json"
            raise JobError(f"{manifest} is missing, and {folder} has no other checkpoint. Restore it, or train again.")
        raise JobError(f"{folder} has no checkpoint yet. Train it first.")
    try:
        found = _whole_weights(folder, step, ema, newest)
    except Damaged as error:
        others = ", ".join(str(one) for one in saved_steps(folder) if one != step)
        remedy = "Choose one with --step, or restore" if others else "Restore"
        exported = step == _finished_step(folder) and not model.damage(folder)
        result = f" The finished model is whole, in {folder.model}." if exported else ""
        cause = str(error) or (f"{folder.checkpoints.location(step)} is missing." if newest else "")
        raise JobError(
            f"{cause} {folder} has no whole snapshot or checkpoint of step {step}. Its other steps are: "
            f"{others or 'none'}. {remedy} that step from a copy.{result}".strip()
        ) from None
    if newest and (reached := max([*begun, (folder.read_summary() or {}).get("steps", 0)])) > step:
        manifest = folder.checkpoints.location(reached) / "manifest.json"
        log.warning(f"Using step {step}. The run reached step {reached}, but there is no {manifest}.")
    return found


def _whole_weights(folder: RunFolder, step: int, ema: bool, newest: bool = False) -> Weights:
    """Only the one file is checked, so a damaged optimiser's state keeps nobody from the weights."""
    stores, damage = [folder.snapshots, folder.checkpoints], ""
    for saved in reversed(stores) if newest else stores:
        if step in saved.steps(complete=False):
            try:
                checkpoint = saved.manifest(step)
                name = AVERAGE if ema and AVERAGE in checkpoint.files else WEIGHTS
                saved.verify(step, name)
            except Damaged as error:
                damage = damage or str(error)
                continue
            if damage:
                log.warning(f"{damage} Using step {step} from {saved.location(step)}.")
            return Weights(saved, checkpoint, name)
    raise Damaged(damage)


def _finished_step(folder: RunFolder, quiet: bool = False) -> int:
    summary = folder.read_summary(quiet)
    return summary["steps"] if summary and summary["status"] == "finished" else 0
