"""Which family a model belongs to."""

import logging
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.models.family import Family
from orchestrator.models.io.parts import Parts

ENTRY_POINTS = "orchestrator.families"
_PREDICTIONS = ("epsilon", "v_prediction", "sample")


def identify(model: Model) -> Family:
    """The model's family, from its configs alone."""
    parts = Parts.find(model)
    config = parts.index if parts.files.is_config else {}
    lone_unet = "block_out_channels" in config and "cross_attention_dim" not in config
    name = parts.index.get("_class_name", "UNet2DModel" if lone_unet else "model of no stated class")
    kind = next((family for family in _families() if name in family.pipelines and family.suits(parts)), None)
    if kind is None:
        known = ", ".join(family.title for family in _families())
        raise JobError(f"model.path {parts} is a {name}, which cannot be trained. The families are {known}.")
    family = kind(parts, model)
    if family.objective_name not in registry.OBJECTIVES:
        known = ", ".join(registry.OBJECTIVES)
        raise JobError(f"{family.title}'s objective_name is '{family.objective_name}'. Make it one of {known}.")
    prediction = family.scheduler_config.get("prediction_type", "epsilon")
    if not family.flow and prediction not in _PREDICTIONS:
        raise JobError(f"The model {parts} predicts '{prediction}'. Choose one of {', '.join(_PREDICTIONS)}.")
    return family


def _families() -> Iterator[type[Family]]:
    """Other packages' are imported only when none of ours fits."""
    yield from map(registry.load, registry.FAMILIES)
    for point in entry_points(group=ENTRY_POINTS):
        try:
            family = point.load()
        except Exception as error:
            raise JobError(f"The family {point.value} does not load ({error!r}). Mend or remove its package.") from None
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise JobError(f"The entry point {point.value} is not a subclass of Family. Mend or remove its package.")
        yield family


def quiet_libraries() -> None:
    """Keep diffusers' and transformers' progress bars and advice off the user's terminal."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # on CUDA, it warns at every int8 product in bf16
    for library in map(import_module, ("transformers", "diffusers")):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
