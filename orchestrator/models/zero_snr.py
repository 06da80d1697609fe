"""`model.zero_terminal_snr`, after "Common Diffusion Noise Schedules and Sample Steps are Flawed" (Lin et al.)."""

from dataclasses import replace

from orchestrator.models.io.parts import Parts
from orchestrator.models.types import Json

SETTINGS = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
"""Of a scheduler. Only trailing steps begin at the last timestep."""
GUIDANCE_RESCALE = 0.7
"""The paper's, against the overexposure that guidance then causes."""
SCHEDULERS = tuple(
    f"{name}Scheduler"
    for name in (
        *("DDIM", "DDPM", "DPMSolverMultistep", "EulerAncestralDiscrete", "EulerDiscrete", "LCM", "TCD"),
        "UniPCMultistep",
    )
)
"""Those that take the settings. Any other would ignore them, as Stable Diffusion 1.5's PNDM does."""


def rescaled(parts: Parts, config: Json) -> tuple[Parts, Json]:
    """The model and its scheduler's config. DDIM takes the place of a scheduler that cannot be rescaled."""
    if not parts.has("scheduler") or parts.index["scheduler"][1] in SCHEDULERS:
        return parts, config | SETTINGS
    index = parts.index | {"scheduler": ["diffusers", "DDIMScheduler"]}
    return replace(parts, index=index), config | SETTINGS | {"_class_name": "DDIMScheduler", "clip_sample": False}
