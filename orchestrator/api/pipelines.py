"""A run's model as a diffusers pipeline."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from orchestrator.driver import base_model
from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.job.schema import RECIPE_KEYS
from orchestrator.lazy import torch
from orchestrator.models import catalog, export
from orchestrator.models.family import Family
from orchestrator.models.method import method_of
from orchestrator.models.types import Pipeline, Tensors
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.model import on_disk
from orchestrator.runfolder.recovery import Weights
from orchestrator.seeding import seed_for

if TYPE_CHECKING:
    from orchestrator.models.trainable import TrainableModel


def weights_seed(job: Job) -> int:
    """That of training. A model from scratch may have random weights that never train, and that no checkpoint has."""
    return seed_for(job.train.seed, "weights")


def has_whole_pipeline(folder: RunFolder) -> bool:
    """Such an export stands alone, so it opens even when its base is gone. Any LoRA is merged into it."""
    return (folder.model / "model_index.json").exists()


def family_of(folder: RunFolder, job: Job, whole: bool = False) -> Family:
    """With `whole`, that of the exported pipeline."""
    if whole:
        own = job.model.model_dump(include=set(RECIPE_KEYS))
        return catalog.identify(Model(path=folder.model.uri, **own))
    try:
        return base_model.family_of(folder, job)
    except JobError as error:
        raise JobError(f"{error} The run's settings are in {folder.job}.") from None


def whole(folder: RunFolder, family: Family) -> Pipeline:
    with on_disk(folder) as path:
        return family.as_trained(family.load_pipeline(path, _precision(family)))


def on_base(folder: RunFolder, job: Job, family: Family, saved: Weights | None) -> Pipeline:
    """With the weights of a snapshot or a checkpoint, or else with those that were exported."""
    from orchestrator.models.trainable import trainable_parameters

    if saved is None:
        return around(built(job, family, method_of(family, job.model).starting_from(folder.model.uri)))
    model = built(job, family, job.model, set(weights := read(saved)))
    export.assign(trainable_parameters(model), weights)
    return around(model)


def read(saved: Weights) -> Tensors:
    from orchestrator.training import state_dict

    return state_dict.read(*saved)


def built(job: Job, family: Family, model: Model, restored: Collection[str] = ()) -> "TrainableModel":
    """As before the first step, but for the weights that are to be `restored`."""
    from orchestrator.models import trainable

    model = model if torch.cuda.is_available() else model.model_copy(update={"quantize": "none"})
    return trainable.load(family, model, _precision(family), weights_seed(job), restored=restored)


def around(model: "TrainableModel") -> Pipeline:
    from orchestrator.models.io.casting import cast

    family, precision = model.family, _precision(model.family)
    encoders = {name: family.load_encoder(name, precision) for name in family.encoders}
    return cast(model.eval(), precision).pipeline(encoders)


def _precision(family: Family) -> "torch.dtype":
    halves = family.captioned and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if halves else torch.float32
