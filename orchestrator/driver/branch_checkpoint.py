"""A branch's first checkpoint: another run's, with what no longer fits the job adapted or left out."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.loss import DIGEST
from orchestrator.runfolder import Checkpoint, Checkpoints
from orchestrator.runfolder.checkpoints import AVERAGE, OPTIMIZER, WEIGHTS, Streamed
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.origin import reading
from orchestrator.schedule import Cursor
from orchestrator.schedule.state import FILE, DataState
from orchestrator.training.config import WorkerConfig

# These stay as they were in the manifest, so that the launch says what it says when any run changes them.
_TOLD_BY_THE_LAUNCH = ("steps", "epochs", "loss", "huber_delta")
_OF_THE_WHOLE_RUN = ("samples", "micro_batches", "graphed", "validation_owed", DIGEST, "held_out_digest")
_OF_ONE_FOLDER = ("restarts", "images_encoded", "captions_encoded")
_Writer = Callable[[Path], None] | Streamed


class First(NamedTuple):
    checkpoint: Checkpoint
    writers: dict[str, _Writer]
    warnings: list[str]


def of(config: WorkerConfig, saved: Checkpoints, checkpoint: Checkpoint, keeps_order: bool) -> First:
    """`config` is the job's, as a new run. Without `keeps_order`, the epoch under way begins again on its data."""
    job, earlier, step = config.job, Job.from_dict(checkpoint.settings), checkpoint.cursor.step
    writers: dict[str, _Writer] = {name: reading(saved, step, name) for name in checkpoint.files}
    warnings, anew = list[str](), f"The optimiser's state begins anew after step {step}"
    if OPTIMIZER not in writers:
        warnings.append(f"{anew}, since a snapshot has none. For an exact branch, start from a checkpoint.")
    elif job.train.optimizer != earlier.train.optimizer:
        warnings.append(f"{anew}, since {job.train.optimizer} cannot use that of {earlier.train.optimizer}.")
        del writers[OPTIMIZER]
    if job.model.from_scratch and job.train.seed != earlier.train.seed:
        _check_seed(config)
    # As text, since the order of patterns counts.
    lora, before = (one.model.lora.model_dump_json(exclude={"dropout", "init"}) for one in (job, earlier))
    differs = job.model.method == "lora" and lora != before
    if differs and (lost := _adapt(config, earlier, saved, checkpoint, writers)):
        warnings.append(f"{anew} for {lost}.")
    writers.setdefault(OPTIMIZER, _no_state)
    if not job.train.ema_decay:
        writers.pop(AVERAGE, None)

    settings, old = stored_settings(job), stored_settings(earlier)
    settings["train"] |= {key: old["train"][key] for key in _TOLD_BY_THE_LAUNCH}
    counts = {name: one for name, one in checkpoint.counts.items() if name not in _OF_ONE_FOLDER}
    if keeps_order:
        if job.train.micro != earlier.train.micro:  # the launch then cuts the rest of the window anew
            settings["train"]["micro_batch_size"], settings["resources"] = earlier.train.micro, old["resources"]
        return First(replace(checkpoint, settings=settings, counts=counts), writers, warnings)

    listing, epoch = config.stream.listing, checkpoint.cursor.epoch
    said = data_state(saved, checkpoint).warnings
    state = DataState(listing.key, epoch, listing.key, warnings=said).to_bytes()
    writers[FILE] = Streamed(lambda: [memoryview(state)])
    if any(checkpoint.cursor[2:]):
        warnings.append(f"After step {step}, epoch {epoch + 1} begins again, since the samples' order has changed.")
    counts = {name: one for name, one in counts.items() if name in _OF_THE_WHOLE_RUN}
    first = Checkpoint(Cursor(step, epoch), settings, listing.fingerprint, counts, checkpoint.loss_scale)
    return First(first, writers, warnings)


def data_state(saved: Checkpoints, checkpoint: Checkpoint) -> DataState:
    """Empty for one that has none."""
    file = saved.location(checkpoint.cursor.step) / FILE
    return DataState.from_bytes(file.read()) if FILE in checkpoint.files else DataState()


def check_shapes(config: WorkerConfig, saved: Checkpoints, checkpoint: Checkpoint) -> None:
    """That the weights fit another base."""
    from orchestrator.training import state_dict

    lora = Job.from_dict(checkpoint.settings).model.lora
    shapes = _shapes(
        config, config.job.model_copy(update={"model": config.job.model.model_copy(update={"lora": lora})})
    )
    trained = state_dict.read_lazily(saved, checkpoint, WEIGHTS).outlines
    if name := next((name for name in shapes if name not in trained or trained[name].shape != shapes[name]), None):
        raise JobError(
            f"The weights of {saved.location(checkpoint.cursor.step)} do not fit {config.family.parts}, at {name}. "
            "A branch needs a base of the same architecture."
        )


def _shapes(config: WorkerConfig, job: Job, restored: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
    import torch

    from orchestrator.models.method import method_of
    from orchestrator.models.trainable import trainable_parameters
    from orchestrator.planning.empty import model_of, part_of
    from orchestrator.planning.meta import META, Tally

    model = model_of(family := config.family, job, torch.float32)
    if restored:
        method, modules = method_of(family, job.model), {part: part_of(family, part, torch.float32) for part in model}
        method.restored = restored
        with META, Tally():
            method.build(modules, torch.float32)
        model.update(modules)
    return {name: one.shape for name, one in trainable_parameters(model).items()}


def _no_state(path: Path) -> None:
    from safetensors.numpy import save_file

    save_file({}, path, metadata={"numbers": json.dumps({"": {}})})


def _check_seed(config: WorkerConfig) -> None:
    import torch

    from orchestrator.models.trainable import trainable_parameters
    from orchestrator.planning.empty import model_of

    model = model_of(config.family, config.job, torch.float32)
    if untrained := sorted(model.state_dict().keys() - trainable_parameters(model).keys()):
        raise JobError(
            f"train.seed gave this model weights that never train, such as {untrained[0]}, and no checkpoint has "
            "them. A branch must keep it."
        )


def _adapt(
    config: WorkerConfig, earlier: Job, saved: Checkpoints, checkpoint: Checkpoint, writers: dict[str, _Writer]
) -> str:
    """Puts the resized adapters into `writers`. Returns the weights that lose their optimiser's state, in words."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    from orchestrator.models.methods.lora_resizing import resized
    from orchestrator.training import state_dict

    job, altered = config.job, set[str]()
    # The layers that `init` added stay adapted.
    shapes = _shapes(
        config, job, set(state_dict.read_lazily(saved, checkpoint, WEIGHTS)) if job.model.lora.init else ()
    )
    for file in {WEIGHTS, AVERAGE} & writers.keys():
        old = state_dict.read(saved, checkpoint, file)
        new = resized(old, earlier.model.lora, job.model.lora, shapes, job.train.seed)
        altered |= {name for name in old if new.get(name) is not old[name]}
        writers[file] = partial(save_file, new)
    if OPTIMIZER not in writers:
        return ""
    if job.train.optimizer == "prodigy":  # whose step size is estimated over all weights together
        del writers[OPTIMIZER]
        return "all weights, since the adapters have changed"
    with saved.file(checkpoint, OPTIMIZER) as path, safe_open(path, "pt") as opened:
        numbers = json.loads(opened.metadata()["numbers"])
        state = {key: opened.get_tensor(key) for key in opened.keys() if key.rpartition("/")[0] not in altered}  # noqa: SIM118
    numbers = {key: one for key, one in numbers.items() if key.rpartition("/")[0] not in altered}
    writers[OPTIMIZER] = partial(save_file, state, metadata={"numbers": json.dumps(numbers)})
    return f"the {len(altered):,} of {len(new):,} adapter matrices that were resized or rescaled" if altered else ""
