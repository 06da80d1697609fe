"""The notes by which programs tell which base a LoRA is for: kohya's `ss_*`, and Stability AI's ModelSpec.

A1111 takes a file whose notes name no base for Stable Diffusion 1, and hides it under the others.
"""

from orchestrator.models.family import Family


def notes(family: Family, side: int) -> dict[str, str]:
    """No date is among them, so that the same weights give the same file."""
    pipeline, config = family.pipeline_class().__name__, family.denoiser_config
    prediction = family.scheduler_config.get("prediction_type", "epsilon")
    velocity, second, implementation = prediction == "v_prediction", False, "diffusers"
    version, architecture = family.title.lower().replace(" ", "_"), family.title.lower().replace(" ", "-")
    if pipeline == "StableDiffusionPipeline":
        second = config.get("cross_attention_dim") == 1024 or bool(config.get("use_linear_projection"))
        version = f"sd_v{1 + second}{'_v' if velocity else ''}"
        architecture = f"stable-diffusion-{'v1' if not second else 'v2-768-v' if velocity else 'v2-512'}"
    elif pipeline == "StableDiffusionXLPipeline":
        version, architecture = "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
        implementation = "https://github.com/Stability-AI/generative-models"
    elif pipeline in ("FluxPipeline", "FluxKontextPipeline"):
        version, architecture = "flux1", "flux-1-dev" if config.get("guidance_embeds") else "flux-1-schnell"
        implementation = "https://github.com/black-forest-labs/flux"
    return {
        "ss_base_model_version": version,
        "ss_v2": str(second),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": implementation,
        "modelspec.title": f"{family.title} LoRA",
        "modelspec.resolution": f"{side}x{side}",
    } | ({} if family.flow else {"modelspec.prediction_type": "v" if velocity else prediction})
