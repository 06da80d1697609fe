"""Which Wan a single file holds, from its header."""

from orchestrator.errors import JobError
from orchestrator.models.io import scales
from orchestrator.models.types import Json

MARK = r"(model\.diffusion_model\.)?head\.modulation$"
_LAYERS = {"patch_embedding", "text_embedding", "time_embedding", "time_projection", "img_emb", "blocks", "head"}
_IN_A_BLOCK = {"self_attn", "cross_attn", "ffn", "norm3", "modulation"}
_OTHER_PARTS = {"vae", "text_encoders"}


def _weights(header: Json) -> Json:
    return {name.removeprefix("model.diffusion_model."): one for name, one in header.items() if scales.is_weight(name)}


def attends_to_clip(header: Json) -> bool:
    return any(name.startswith("img_emb.") for name in _weights(header))


def layout(header: Json, title: str) -> tuple[str, str | None]:
    """As `SingleFile.layout`. 2.1's 14B for text has the shapes of either expert of 2.2."""
    weights = _weights(header)
    # diffusers would leave such layers out, and what remains is another model.
    if other := next((name for name in sorted(weights) if not _is_known(name)), None):
        raise JobError(
            f"{title} is a Wan with further inputs, such as VACE or that for first and last frames: it has {other}. "
            "Choose a text-to-video or image-to-video Wan."
        )
    sizes = tuple(weights.get("patch_embedding.weight", {}).get("shape", ())[:2])
    if sizes == (5120, 36):
        name = "Wan2.1-I2V-14B-480P" if attends_to_clip(header) else "Wan2.2-I2V-A14B"
        return "WanImageToVideoPipeline", f"Wan-AI/{name}-Diffusers"
    known = {(1536, 16): "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", (3072, 48): "Wan-AI/Wan2.2-TI2V-5B-Diffusers"}
    return "WanPipeline", known.get(sizes)


def _is_known(name: str) -> bool:
    first, *rest = name.split(".")
    if first == "blocks":
        return not _IN_A_BLOCK.isdisjoint(rest[1:2])
    return first in _LAYERS | _OTHER_PARTS and name != "img_emb.emb_pos"
