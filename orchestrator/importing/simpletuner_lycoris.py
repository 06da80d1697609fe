"""The file that SimpleTuner's `lycoris_config` names."""

import re

from orchestrator.importing import adapters
from orchestrator.importing.config import Config, read
from orchestrator.importing.draft import Draft
from orchestrator.importing.notes import Kind

_CLASSES = {".*Attention": adapters.ATTENTION, ".*FeedForward": adapters.FEED_FORWARD, ".*Block": "all-linear"}


def convert(draft: Draft, config: Config) -> None:
    if not (file := config.referenced(config.text("lycoris_config", default="config/lycoris_config.json"))):
        reason = "This file was not found, so the job has a plain LoRA. Put it beside the config, and import again."
        draft.note(Kind.TO_DO, config.cite("lycoris_config"), reason)
        return
    own = config.child(read(file), "lycoris.", file)
    decomposed = own.cite("dora_wd") if own.is_on("dora_wd") else None
    kind = adapters.choose(draft, own.cite("algo"), own.text("algo", default="lora"), decomposed)
    rank = own.whole("linear_dim", default=4, least=1)
    draft.lora(own, rank, own.number("linear_alpha", default=1) or rank, "linear_alpha", _targets(draft, own))
    factor = own.whole("factor", default=-1, least=-1)
    if kind == "lokr":
        factors = [key for key in own.values if re.fullmatch(r"apply_preset\.module_algo_map\.\w+\.factor", key)]
        if others := [key for key in factors if own.number(key) != factor]:
            draft.note(Kind.MINOR, own.cite(*others), "All layers have one model.lora.lokr_factor.")
        adapters.lokr(draft, own.cite("full_matrix", "linear_dim"), factor, own.flag("full_matrix"))
    adapters.dropout(draft, own.number("dropout"))
    own.ignore("bypass_mode")


def _targets(draft: Draft, own: Config) -> list[str]:
    """LyCORIS chooses layers by the classes of the modules that hold them."""
    key = "apply_preset.target_module"
    names = given if isinstance(given := own.take(key), list) else []
    found = [next((ours for theirs, ours in _CLASSES.items() if re.fullmatch(theirs, str(one))), "") for one in names]
    if not (found and all(found)):
        reason = "Every linear layer of the blocks is adapted. model.lora.targets chooses others."
        draft.note(Kind.MINOR, own.cite(key), reason)
        return ["all-linear"]
    # Sana's feed-forward layers are convolutions, of another class.
    return [one for one in dict.fromkeys(found) if (draft.family, one) != ("sana", adapters.FEED_FORWARD)]
