"""`model.lora.init`: whether a file's adapters fit the job's."""

from collections.abc import Collection, Mapping

from orchestrator.errors import JobError
from orchestrator.job import Lora
from orchestrator.models.io.factors import MAGNITUDES, TITLES, AnyAdapter, Variant
from orchestrator.models.io.lora_header import LoraHeader
from orchestrator.models.types import Tensors

_MERGE = "Give it as model.merge, in place of model.lora.init."


def check_header(lora: Lora, header: LoraHeader) -> None:
    """All that shows before the model is loaded."""
    _check_types(lora, header.types)
    for entry in (entry for own in header.entries.values() for entry in own.values()):
        if MAGNITUDES in entry.keys and "lora_A" not in entry.keys:
            raise JobError(f"{_title(lora)} has DoRA's magnitudes too, and the two do not train together. {_MERGE}")
    # A file has other names for the layers, so ranks that differ by layer are checked later, as are LoKr's.
    if lora.type != "lokr" and not (lora.conv_rank or lora.rank_pattern) and header.known_rank > lora.rank:
        raise JobError(f"{_title(lora)} has rank {header.known_rank}. Set model.lora.rank to at least that.")


def _check_types(lora: Lora, types: Collection[str]) -> None:
    """A plain LoRA is a DoRA whose magnitudes are the norms that it gives."""
    if set(types) <= ({"lora", "dora"} if lora.type == "dora" else {lora.type}):
        return
    needed = set(types) - ({"lora"} if "dora" in types else set())
    found = " and ".join(TITLES[one] for one in sorted(needed))
    remedy = f"Set model.lora.type={min(needed)}, or give it as model.merge." if len(needed) == 1 else _MERGE
    raise JobError(f"{lora.init} holds a {found}, and model.lora.type is {lora.type}. {remedy}")


def check_layers(lora: Lora, layers: Mapping[str, tuple[AnyAdapter, Tensors]]) -> None:
    """By layer, the file's adapter and the matrices that are to hold it."""
    needed: dict[str, tuple[int, str]] = {}
    for layer, (adapter, matrices) in layers.items():
        rank = _least_lokr_rank(lora, layer, adapter, matrices) if lora.type == "lokr" else adapter.rank
        given, key = lora.rank_of(layer)
        if rank > given:
            needed[key] = max(needed.get(key, (0, "")), (rank, layer))
    for key, (rank, layer) in needed.items():
        verb = "needs" if lora.type == "lokr" else "has"
        raise JobError(f"{_title(lora)} {verb} rank {rank} at {layer}. Set model.lora.{key} to at least that.")


def _least_lokr_rank(lora: Lora, layer: str, adapter: AnyAdapter, matrices: Tensors) -> int:
    if isinstance(adapter, Variant) and adapter.rows is not None:
        raise JobError(
            f"{_title(lora)} is for a fused layer, and its part for {layer} is no Kronecker product. {_MERGE}"
        )
    if (found := tuple(adapter.matrices["lokr_w1"].shape)) != (wanted := tuple(matrices["lokr_w1"].shape)):
        cause = f"{_title(lora)} has a first matrix of {found} for {layer}, and this job's is {wanted}."
        if max(found) == lora.lokr_factor:  # LyCORIS gives it the smaller factor of a narrow layer, and peft this one
            raise JobError(f"{cause} {_MERGE}")
        remedy = f"Set model.lora.lokr_factor as it was in training, which may be {max(found)} or unset"
        raise JobError(f"{cause} {remedy}, or give the file as model.merge.")
    if "lokr_w2" in matrices:
        return 0
    if "lokr_w2" not in adapter.matrices:
        return adapter.rank
    return -(-max(adapter.matrices["lokr_w2"].shape[:2]) // 2)  # from which peft keeps the second matrix whole


def _title(lora: Lora) -> str:
    return f"The {TITLES[lora.type]} {lora.init}"
