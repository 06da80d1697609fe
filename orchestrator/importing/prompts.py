"""Other trainers' sample prompts, as `validation.prompts`."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.importing.config import Config
from orchestrator.importing.draft import GUIDED, Draft
from orchestrator.importing.notes import Kind

Names = Mapping[str, str]
"""From our key to the trainer's names for it, which spaces part."""


def from_line(line: str) -> dict[str, str]:
    """`a fox --w 768 --n blurry`, as kohya and ai-toolkit write a prompt."""
    prompt, *flags = line.split(" --")
    return {name: value.strip() for name, _, value in (one.partition(" ") for one in flags)} | {
        "prompt": prompt.strip()
    }


def settings_of(config: Config, names: Names) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, theirs in names.items():
        keys = theirs.split()
        if key.endswith("prompt"):
            found[key] = config.text(*keys) if config.peek(*keys) else None
        elif key in ("guidance_scale", "lora_strength"):
            found[key] = config.number(*keys, default=None)
        else:
            found[key] = config.whole(*keys, default=None, least=-1)
    return {key: one for key, one in found.items() if one is not None and (key, one) != ("seed", -1)}  # -1 is random


def add(draft: Draft, prompts: Sequence[dict[str, Any]]) -> None:
    """What all of them share goes into the section. The draft has its data."""
    prompts = [dict(one) for one in prompts if one.get("prompt")]
    if prompts and draft["model.method"] == "controlnet":
        reason = "A ControlNet's samples need an image each. Set validation.prompts and validation.controls."
        draft.note(Kind.SAME_WEIGHTS, [], reason)
        prompts = []
    if draft.is_editor and not all(one.get("references") for one in prompts):
        reason = "Prompts without a picture to edit are left out. Give each its references in validation.prompts."
        draft.note(Kind.SAME_WEIGHTS, [], reason)
        prompts = [one for one in prompts if one.get("references")]
    if draft.needs_first_frame and not all(one.get("references") for one in prompts):
        reason = "Prompts without a first frame are left out. Give each one as its references in validation.prompts."
        draft.note(Kind.SAME_WEIGHTS, [], reason)
        prompts = [one for one in prompts if one.get("references")]
    if not prompts:
        if not draft["validation.data"]:
            draft.settings.pop("validation.every", None)
        return
    for one in prompts:
        if draft.family in GUIDED and one.pop("negative_prompt", None):
            reason = "FLUX.1's samples have no negative prompt, unless you set validation.negative_prompt."
            reason = reason if draft.family == "flux" else "FLUX.2 dev follows no negative prompt."
            draft.note(Kind.SAME_WEIGHTS, [], reason)
        if one.get("lora_strength") == 1 or draft["model.method"] != "lora":
            one.pop("lora_strength", None)
    common = {key: one for key, one in prompts[0].items() if all(other.get(key) == one for other in prompts)}
    common = {key: one for key, one in common.items() if key not in ("prompt", "references")}
    own = [{"prompt": one["prompt"]} | {key: one[key] for key in one if key not in common} for one in prompts]
    draft["validation.prompts"] = [one if len(one) > 1 else one["prompt"] for one in own]
    for key, one in common.items():
        draft[f"validation.{key}"] = one
