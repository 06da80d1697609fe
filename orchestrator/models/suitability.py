"""Models that load and train without an error, towards a wrong result. Each function gives the cause and the remedy."""

import math
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.errors import JobError, Outage
from orchestrator.job import Model
from orchestrator.lazy import torch
from orchestrator.logs import log
from orchestrator.models.catalog import quiet_libraries
from orchestrator.models.family import Family
from orchestrator.models.io import wan_files
from orchestrator.models.io.parts import Parts
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Tensor

# With what diffusers takes where a config has none, as those of Stable Diffusion 1.x's time do.
_NORMALISATION = {"scaling_factor": 0.18215, "shift_factor": 0, "latents_mean": 0, "latents_std": 1}
_MOST_DISTANCE = 0.5
"""Between two VAEs' latents, as a share of the base's. A copy in fp8 is 0.08 away, and an unrelated one 1 or more."""
_VAE_REMEDY = "Remove model.vae, or give a VAE that was made for this model"


def in_configs(family: Family, model: Model) -> Iterator[tuple[str, str]]:
    """What can be told without torch."""
    if family.objective_name == "diffusion" and (objective := _other_objective(family)):
        cause = f"The model {family.parts} was trained with {objective}, which is not supported for {family.title}"
        yield cause, "Choose a model that predicts noise or velocity"
    single = family.parts.single
    if single and single.embeds_guidance() and not family.denoiser_config.get("guidance_embeds"):
        cause = f"{single.location} takes a guidance value, and model.config {family.files} would drop those layers"
        yield cause, "Set model.config to a guidance-distilled model, such as black-forest-labs/FLUX.1-dev"
    if single and single.gives_references_timestep_zero() and not family.denoiser_config.get("zero_cond_t"):
        cause = f"{single.location} gives its references the timestep 0, and model.config {family.files} would not"
        yield cause, "Set model.config to Qwen/Qwen-Image-Edit-2511"
    if single and wan_files.attends_to_clip(single.header()) and not family.vision_parts:
        cause = f"{single.location} attends to CLIP, and model.config {family.files} would drop those layers"
        yield cause, "Set model.config to a Wan 2.1 image-to-video model"
    if (base := _base_of_vae(family, model)) and base.files.config("vae/config.json"):
        for key, default in _NORMALISATION.items():
            ours, theirs = (config.get(key) or default for config in (family.vae_config, base.config("vae")))
            if not _same(ours, theirs):
                cause = f"its {key} is {ours}, where the base's is {theirs}"
                yield f"model.vae is for another latent space than {family.parts}: {cause}", _VAE_REMEDY
                return


def in_weights(family: Family, model: Model) -> Iterator[tuple[str, str]]:
    """A lone VAE file borrows the base's config, so only its latents show whether it belongs to the base."""
    base, file = _base_of_vae(family, model), family.parts.replaced.get("vae")
    if not (base and isinstance(file, SingleFile)):
        return
    quiet_libraries()
    ours = _latents(family, family.parts)
    try:
        theirs = _latents(family, base)
    except (JobError, Outage) as error:  # the run itself has no need of it
        log.info(f"model.vae is taken to fit, as the base's own VAE is not at hand to compare it with. {error}")
        return
    # A base whose own VAE gives NaN is a common reason to replace it, and passes.
    if (distance := float((ours - theirs).norm() / theirs.norm())) > _MOST_DISTANCE:
        cause = f"its latents differ from those of the base's VAE by {distance:.0%}"
        yield f"model.vae {file.location} is for another latent space than {family.parts}: {cause}", _VAE_REMEDY


def _other_objective(family: Family) -> str | None:
    config, single = family.scheduler_config, family.parts.single
    scheduler = f"{config.get('_class_name')} {family.parts.index.get('scheduler')}"
    continuous = config.get("timestep_type") == "continuous" or "CosineDPM" in scheduler
    if "EDM" in scheduler or continuous or (single and single.is_edm()):
        return "EDM's objective"
    return "flow matching" if "FlowMatch" in scheduler or config.get("use_flow_sigmas") else None


def _base_of_vae(family: Family, model: Model) -> Parts | None:
    """The parts without `model.vae`, where the denoiser has learnt the latents of their VAE."""
    if not model.vae or model.from_scratch or "vae" not in family.encoders:
        return None
    parts = family.parts
    replaced = {part: source for part, source in parts.replaced.items() if part != "vae"}
    if parts.single and "vae" in parts.single.parts():
        replaced["vae"] = parts.single
    return replace(parts, replaced=replaced)


def _same(one: float | list[float], other: float | list[float]) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return not isinstance(one, list) and not isinstance(other, list) and math.isclose(one, other, rel_tol=0.01)


def _latents(family: Family, parts: Parts) -> Tensor:
    """The means for a picture of smooth colours, which VAEs of one latent space agree on best."""
    colours = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pixels = torch.nn.functional.interpolate(colours, size=128, mode="bilinear")
    with torch.no_grad():
        return family.encode_images(parts.load("vae", dtype=torch.float32).eval(), pixels)[:, : family.channels]
