"""Which settings may change when a run is carried on from a checkpoint."""

import bisect
import itertools
import os
from collections.abc import Collection, Iterator

from orchestrator.driver import defaults
from orchestrator.driver.resolve import DEFAULT_STEPS
from orchestrator.errors import JobError
from orchestrator.job import DataSet, Job, Train
from orchestrator.job.files import flatten
from orchestrator.job.loss import DIGEST, digest_of
from orchestrator.job.stage import KINDS, OF_THE_POOL
from orchestrator.logs import log
from orchestrator.models.io.files import is_stamp
from orchestrator.runfolder import Checkpoint, JsonObject, RunFolder
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.journal import read_lines
from orchestrator.sources.user_stages import Stages, needs_no_key
from orchestrator.training.rates import cycles, held_steps, learning_rate

# A checkpoint's cursor and tensors mean something else under another value of these.
_FIXED = ("model.", "data.", "validation.holdout", "train.batch_size", "train.seed", "train.optimizer")
_OF_ONE_COMMAND = ("train.max_minutes",)
_FREE = ("data.max_skipped", "data.outage_seconds", "data.skip_unreachable", "data.relist", "model.encoder_precision")
# Remedies that other messages give. They change what later steps train on, so the summary tells of them.
_WARNED_OF = ("data.encoding", "model.quantize", "model.fp8_matmul")
# The losses before and after a change to these cannot be compared.
_OF_THE_LOSS = ("train.loss", "train.huber_delta", "train.timestep_range", "validation.data")
# How a run is carried out and watched. Its weights do not depend on them.
_OPERATIONAL = (
    *("output", "resources.", "cache.", "tracking.", "validation.", "model.offload"),
    *("data.max_skipped", "data.outage_seconds", "data.skip_unreachable", "data.relist"),
    *("train.checkpoint_", "train.keep_checkpoints", "train.snapshot_every", "train.log_samples"),
    "train.max_micro_batch_size",
    *("train.max_minutes", "train.timeout_minutes", "train.gradient_checkpointing", "train.shard", "train.overlap"),
    *("train.cuda_graphs", "train.compile", "train.attention_backend", "train.pin_memory", "train.distributed_backend"),
)
LENGTH = ("train.steps", "train.epochs")
REMEDIES = (*_WARNED_OF, *defaults.FREE, "train.micro_batch_size", "train.precision", "model.encoder_precision")
"""The settings that a stop's message may ask for, though the weights depend on them."""


def is_operational(key: str) -> bool:
    return plain(key).startswith(_OPERATIONAL) and key not in ("validation.holdout", "validation.data")


def is_extension(before: JsonObject, now: JsonObject) -> bool:
    """Whether the run is no shorter, and its steps so far are those of a run that was so long from the start."""
    (old_steps, old_epochs), (steps, epochs) = ([one[key] for key in LENGTH] for one in (before, now))
    if old_epochs or epochs:
        is_longer = 0 < (old_epochs or 0) <= (epochs or 0)
    else:
        is_longer = (old_steps or DEFAULT_STEPS) <= (steps or DEFAULT_STEPS)
    return is_longer and now["train.lr_schedule"] == "constant"


def differences(before: JsonObject, now: JsonObject) -> dict[str, str]:
    """Between two results of `comparable`, in words."""
    changed = [key for key in now | before if now.get(key) != before.get(key)]
    return {key: f"{key} was {before.get(key)}, and is now {now.get(key)}" for key in changed}


def check_continuation(job: Job, checkpoint: Checkpoint, folder: RunFolder, same_files: Collection[str]) -> list[str]:
    """Returns the warnings. The settings in `same_files` may name copies. The listing judges `data.path`."""
    earlier, step = Job.from_dict(checkpoint.settings), checkpoint.cursor.step
    before, now = comparable(earlier), comparable(job)
    free = {*_FREE, *_OF_ONE_COMMAND, "model.offload", *defaults.FREE, *same_files}
    changes = {key: text for key, text in differences(before, now).items() if plain(key) not in free}
    if is_stamp(job.model.revision):  # the user has vouched for a model that was uploaded again
        changes.pop("model.revision", None)
    of_models = list(_model_stage_changes(earlier, job, changes))
    # A function may be mended. A filter also shapes the schedule, so there the user must vouch for the change.
    for number, stage in enumerate(job.data.stages):
        if (key := f"data.stages[{number}].version") in changes and key in before:
            if stage.filter and not stage.is_pinned:
                remedy = "if it keeps the same samples, set its version"
                changes[key] = f"the code of {stage.function} has changed ({remedy})"
            elif not stage.filter or before[key].startswith("auto:"):
                del changes[key]
                log.info(f"Changed since the checkpoint: the code of {stage.function}.")
    warned = [key for key in changes if plain(key) in _WARNED_OF and key in before and key in now]
    if _is_mended(job, checkpoint):
        changes.setdefault("train.loss", f"the code of the loss {now['train.loss']} has changed")
    remarks = {key: changes.pop(key) for key in _OF_THE_LOSS if key in changes}
    if (earlier.train.loss, job.train.loss) != ("huber", "huber"):
        remarks.pop("train.huber_delta", None)
    if "validation.data" in remarks:
        remarks["validation.data"] += ", so the held-out losses before and after cannot be compared"
    moved = [key for key in changes if plain(key) == "data.path" and key in before and key in now]
    if fixed := [text for key, text in changes.items() if key.startswith(_FIXED) and key not in warned + moved]:
        branch = f"'--from {folder}@{step}' starts another run from that step, and --fresh one"
        lora, old = job.model.lora, earlier.model.lora
        is_alike = (job.model.method, lora.type, lora.lokr_factor) == (earlier.model.method, old.type, old.lokr_factor)
        can_branch = is_alike and lora.rank >= old.rank and job.model.expert == earlier.model.expert
        raise JobError(
            f"{folder} holds a run with other settings: {'; '.join(fixed)}. Restore them to carry it on from step "
            f"{step}. With the new ones, {branch if can_branch else '--fresh starts another run'} from step 0."
        )
    for key, text in changes.items():
        if key in moved or (key.startswith("train.") and key not in LENGTH):
            log.info(f"Changed since the checkpoint: {text}.")
    texts = [*(changes[key] for key in warned), *of_models, *remarks.values()]
    return [*(f"After step {step}, {text}." for text in texts), *_rate_change(earlier, job, checkpoint, folder)]


def _model_stage_changes(earlier: Job, job: Job, changes: dict[str, str]) -> Iterator[str]:
    """Takes them out of `changes`. A model stage does not shape the schedule, so it may be mended in any way."""
    stages = Stages.of(job.data.stages)
    for call in [call for call in (*stages.models, *stages.calls) if call.place < len(earlier.data.stages)]:
        if call.stage.has_model != earlier.data.stages[call.place].has_model and not needs_no_key(call):
            yield f"{call.name} runs {'once for each sample' if call.stage.has_model else 'at each draw'}"
    for call in stages.models:
        own = tuple(f"data.stages[{call.place}].{key}" for key in ("version", "max_side", "args"))
        if call.place < len(earlier.data.stages) and (keys := [key for key in changes if key.startswith(own)]):
            for key in keys:
                del changes[key]
            stay = ", but for any that it had refused before the run began" if call.kind == "filter" else ""
            yield f"the stage {call.name} has changed, and runs again on each sample{stay}"


def _is_mended(job: Job, checkpoint: Checkpoint) -> bool:
    return DIGEST in checkpoint.counts and checkpoint.counts[DIGEST] != digest_of(job.train.loss).get(DIGEST)


def _rate_change(earlier: Job, job: Job, checkpoint: Checkpoint, folder: RunFolder) -> Iterator[str]:
    """A decaying rate is a function of the share of the run that is done, so another length makes it jump."""
    old, new, (step, epoch, *_) = earlier.train, job.train, checkpoint.cursor
    if (old.steps, old.epochs) == (new.steps, new.epochs) or new.lr_schedule == "constant":
        return
    lines = [line for line in read_lines(folder.metrics) if 0 < line.get("step", 0) <= step]
    last = lines[-1].get("learning_rate") if lines else None
    if new.steps:
        progress = step / new.steps
    elif not epoch and old.epochs and old.lr_schedule != "constant" and last is not None:
        progress = _progress_by_rate(old, lines) * old.epochs / (new.epochs or 1)
    else:  # the steps of earlier epochs give the length of one
        earlier_steps = sum(line.get("epoch", 0) <= epoch for line in lines)
        within = min(1, (step - earlier_steps) * epoch / earlier_steps) if earlier_steps else 0
        progress = (epoch + within) / (new.epochs or 1)
    if progress < 1:
        was = "" if last is None else f"from {last:.3g} "
        end = f"step {new.steps}" if new.steps else f"the end of epoch {new.epochs}"
        floor = f"{new.learning_rate * new.lr_floor:.3g}" if new.lr_floor else "zero"
        course = f"ends the last of its {cycles(new)} cycles" if cycles(new) > 1 else f"falls to {floor}"
        yield (
            f"After step {step} the {new.lr_schedule} schedule has another length, so the learning rate goes {was}to "
            f"{'' if new.steps else 'about '}{learning_rate(new, step + 1, progress):.3g}, and {course} at {end}. "
            "For no jump, adjust train.learning_rate or set train.lr_schedule=constant with the earlier rate."
        )


def _progress_by_rate(train: Train, lines: list[JsonObject]) -> float:
    """Within the first epoch, only the rates show how much of the run is done. Each rise is a restart."""
    rates = {line["step"]: line["learning_rate"] for line in lines if "learning_rate" in line}
    shares = [rate / learning_rate(train, step, 0) for step, rate in rates.items()]
    cycle = min(cycles(train) - 1, sum(later > 1.000001 * one for one, later in itertools.pairwise(shares)))
    if (step := max(rates)) - 1 <= held_steps(train):
        return 0
    held, fallen = held_steps(train) / (step - 1), [(cycle + done / 1000) / cycles(train) for done in range(1001)]
    places = [one / (1 - held * (1 - one)) for one in fallen]
    return places[bisect.bisect(places, -rates[step], hi=1000, key=lambda done: -learning_rate(train, step, done))]


def plain(key: str) -> str:
    """`data.encoding` for `data.path[0].encoding`."""
    return f"data.{key.partition('].')[2]}" if key.startswith("data.path[") else key


def comparable(job: Job) -> JsonObject:
    """Its settings by dotted key, without credentials."""
    flat = flatten(stored_settings(job))
    # Each `ray job submit` unpacks the user's files into another folder.
    flat["train.loss"] = os.path.basename(flat["train.loss"])
    for key in ("train.callbacks", "validation.metrics"):
        flat[key] = [os.path.basename(name) for name in flat[key]]
    if options := {key.rpartition(".")[2]: flat.pop(key) for key in list(flat) if key.startswith("validation.data.")}:
        given = {key: one for key, one in options.items() if one != DataSet.model_fields[key].default}
        given = {key: one for key, one in given.items() if f"data.{key}" not in _FREE}
        flat["validation.data"] = given if len(given) > 1 else given["path"]
    for key in ("rank_pattern", "alpha_pattern"):  # the first that matches counts
        if len(patterns := getattr(job.model.lora, key)) > 1:
            flat[f"model.lora.{key}'s order"] = list(patterns)
    if isinstance(sets := flat["data.path"], list):
        del flat["data.path"]
        for number, options in enumerate(sets):
            flat |= {f"data.path[{number}].{key}": one for key, one in options.items()}
    for number, stage in enumerate(flat.pop("data.stages")):
        stage |= {kind: os.path.basename(stage[kind]) for kind in KINDS if stage[kind]}
        flat |= {f"data.stages[{number}].{key}": one for key, one in stage.items() if key not in OF_THE_POOL}
    return flat
