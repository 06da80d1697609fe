"""An adapter of a model with experts is a file for each. Their keys are alike, so a note or the name tells whose."""

import re

from orchestrator.models.io.single_file import SingleFile

NOTE = "expert"
NAMES = {name: f"{name}_lora.safetensors" for name in ("high_noise", "low_noise")}
"""In an export, by `model.expert`'s names."""
_IN_A_NAME = re.compile("((?<![A-Za-z])(?i:high|low)|High|Low)[-_ ]?(?i:noise)")


def expert_of(file: SingleFile) -> str | None:
    if (noted := (file.header().get("__metadata__") or {}).get(NOTE)) in NAMES:
        return str(noted)
    found = {f"{word.lower()}_noise" for word in _IN_A_NAME.findall(file.location.name)}
    return found.pop() if len(found) == 1 else None
