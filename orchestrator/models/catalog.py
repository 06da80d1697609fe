"""The families, and which of them a model belongs to."""

from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.models.ddpm import Ddpm
from orchestrator.models.family import Family
from orchestrator.models.files import ModelFiles
from orchestrator.models.stable_diffusion import StableDiffusion

FAMILIES: tuple[type[Family], ...] = (Ddpm, StableDiffusion)
_PREDICTIONS = ("epsilon", "v_prediction", "sample")


def identify(model: Model) -> Family:
    """The model's family, from its configs alone."""
    files = ModelFiles.find(model.path, model.revision)
    config = files.config("model_index.json") or files.config("config.json")
    if config is None:
        raise JobError(f"model.path {files} has no model_index.json. Give a model in diffusers' layout.")
    lone_unet = files.is_config and "cross_attention_dim" not in config and "block_out_channels" in config
    name = config.get("_class_name", "UNet2DModel" if lone_unet else "model of no stated class")
    kind = next((family for family in FAMILIES if name in family.pipelines), None)
    if kind is None:
        known = " and ".join(f"{family.title} ({family.pipelines[0]})" for family in FAMILIES)
        raise JobError(f"model.path {files} is a {name}, which cannot be trained. The families are {known}.")
    family = kind(files)
    if (prediction := family.scheduler_config.get("prediction_type", "epsilon")) not in _PREDICTIONS:
        raise JobError(f"The model {files} predicts '{prediction}'. Choose one of {', '.join(_PREDICTIONS)}.")
    return family


def quiet_libraries() -> None:
    """Keep diffusers' and transformers' progress bars and advice off the user's terminal."""
    import transformers

    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    import diffusers

    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
