"""Other trainers' DoRA, LoHa and LoKr, as `model.lora`. The draft has its rank and alpha."""

from orchestrator.importing.config import Setting
from orchestrator.importing.draft import Draft
from orchestrator.importing.notes import Kind

ATTENTION = r"(attn\d?|attention)\..*"
FEED_FORWARD = r"(ff(_context)?|(img|txt)_mlp|feed_forward)\..*"
WHOLE_RANK = 16_384
"""At which LoKr splits no layer's second matrix."""
_KINDS = {"lora": "lora", "locon": "lora", "dora": "dora", "loha": "loha", "lokr": "lokr"}


def choose(draft: Draft, settings: list[Setting], name: str, decomposed: list[Setting] | None = None) -> str:
    """`decomposed` are any settings that add DoRA's magnitudes to it. Returns our kind."""
    if (kind := _KINDS.get(name.lower())) is None:
        draft.other_adapter(settings, name)
        return "lora"
    if decomposed and kind in ("loha", "lokr"):
        draft.note(Kind.MAJOR, decomposed, "Only a LoRA gets DoRA's magnitudes. The job's adapter has none.")
    elif decomposed:
        kind = "dora"
    draft["model.lora.type"] = None if kind == "lora" else kind
    return kind


def on_inputs(draft: Draft, settings: list[Setting]) -> None:
    if draft["model.lora.type"] == "dora":
        draft.note(Kind.MINOR, settings, "DoRA has a magnitude for each output here, and not for each input.")


def lokr(draft: Draft, settings: list[Setting], factor: int, is_whole: bool) -> None:
    """As in LyCORIS, alpha has no effect here on a layer whose matrices are whole."""
    draft["model.lora.lokr_factor"] = factor if factor > 0 else None
    for prefix in ("model.lora.", "model.lora.conv_"):
        if (rank := draft[f"{prefix}rank"]) and (is_whole or rank > WHOLE_RANK):
            draft[f"{prefix}rank"] = draft[f"{prefix}alpha"] = WHOLE_RANK
            draft.note(Kind.CONVERTED, settings, f"A rank of {WHOLE_RANK:,} keeps both of LoKr's matrices whole.")


def dropout(draft: Draft, chance: float) -> None:
    """LyCORIS and ai-toolkit take no notice of it for LoHa and LoKr."""
    if draft["model.lora.type"] not in ("loha", "lokr"):
        draft["model.lora.dropout"] = chance or None
