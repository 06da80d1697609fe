"""What an adapter's file holds, from its header alone, so that a job is refused before any weights load."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from orchestrator.errors import JobError
from orchestrator.job.lora import layers_called
from orchestrator.logs import log
from orchestrator.models.io import expert_files
from orchestrator.models.io.factors import MAGNITUDES, RANK_AXES, TITLES, type_of
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Json
from orchestrator.storage import Location

METADATA = "lora_adapter_metadata"  # where diffusers keeps alpha
_PEFT_FILE, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_LARGE_ENCODER = "large text encoder"  # T5 or a language model, which has another number in each family
_PREFIXES = (
    ("text_encoder", r"text_encoder(_1)?\.|lora_te1?_|(text_encoders\.)?clip_[lh]\.(transformer\.)?"),
    ("text_encoder_2", r"text_encoder_2\.|lora_te2_|(text_encoders\.)?clip_g\.(transformer\.)?"),
    (_LARGE_ENCODER, r"text_encoder_3\.|lora_te3_|t5\.|text_encoders\.\w+\.(transformer\.)?"),
    ("VAE", r"vae\.|lora_vae_"),
    ("ControlNet", r"controlnet\."),
    ("", r"(unet|transformer|(model\.)?diffusion_model)\.|lora_(unet|transformer)_|lycoris_|"),
)
_WRAPPERS = re.compile(r"\b(base_model\.model|_orig_mod)\.")  # peft's and torch.compile's
# peft may add the adapter's name after the matrix's.
_MATRIX = r"([._]lora(_linear_layer)?[._]|(?<=_lora\d)\.)({}A|B|down|up)(\.(?!bias$)\w+)?(\.weight)?"
_FACTOR = rf"\.(?P<factor>hada_w[12]_[ab]|lokr_w[12](_[ab])?|{MAGNITUDES}|dora_scale|magnitude)(\.\w+)?(\.weight)?"
_KEY = re.compile(rf"(?P<layer>.+?)(({_MATRIX.format('')}|_lora)?\.alpha|{_MATRIX.format('?P<matrix>')}|{_FACTOR})")
_FUSED = re.compile("qkv|kv_linear|linear1|gate_up")
_ROLES = {"A": "lora_A", "down": "lora_A", "B": "lora_B", "up": "lora_B", None: "alpha"}
_ROLES |= {"dora_scale": MAGNITUDES, "magnitude": MAGNITUDES}
# The products that an adapter consists of, each as its left and its right matrix. LoKr's may be stored whole.
_LORA = {"lora": ("lora_B", "lora_A")}
_PRODUCTS = {
    "lora": _LORA,
    "dora": _LORA,
    "loha": {name: (f"{name}_a", f"{name}_b") for name in ("hada_w1", "hada_w2")},
    "lokr": {name: (f"{name}_a", f"{name}_b") for name in ("lokr_w1", "lokr_w2")},
}
_SAID = {"lora_A": "down", "lora_B": "up"}
_OTHER_KINDS = {
    "OFT weights": r"oft_",
    "GLoRA weights": r"\.[ab][12]\.weight$",
    "IA3 weights": r"ia3_|\.on_input$",
    "a Tucker decomposition (lora_mid, hada_t1 or lokr_t2)": r"lora_mid|hada_t[12]|lokr_t2",
    "textual inversion embeddings": r"^(bundle_emb|emb_params|string_to_param|clip_[lg]$)",
    "adapters of an embedding": r"lora_embedding_",
    "a Control LoRA's weights": r"^lora_controlnet|reshape_weight",
    "whole differences of weights (diff)": r"\.(diff|w_norm|set_weight)$",
    "changes to biases": r"\.(diff_b|b_norm)$|lora_.*\.bias$",
    "tensors that are neither a LoRA's matrices nor its alphas": "",
}
_ANOTHER = "Give a LoRA that was trained for this model"
_PLAIN = "Give another file, or merge this one into its base with another program and give the result as model.path"
# Earlier releases left such tensors out of a merge. Their runs can change neither model.merge nor model.path.
_BEGUN = (
    "A run that has already trained with this file in model.merge did so without such tensors: to carry it on or "
    "export it, keep a copy of the file, save it again under the same name without them, and delete any base.json in "
    "the run's folder"
)


class PipelineLayout(Protocol):
    """What a LoRA's file is read and written by. A `Family` is one."""

    title: ClassVar[str]
    kohya_prefix: ClassVar[str]
    denoiser_folder: str
    text_parts: tuple[str, ...]
    clip_parts: tuple[str, ...]

    def denoiser_class(self) -> type: ...


class Entry(NamedTuple):
    """One layer's keys in the file."""

    keys: dict[str, str]
    """By peft's names for the matrices."""
    alpha: str | None
    rank: int | None
    """None for a LoKr whose matrices are both whole."""

    @property
    def key(self) -> str:
        """For messages."""
        return self.keys.get("lora_A") or min(self.keys.values())


@dataclass(frozen=True)
class LoraHeader:
    entries: dict[str, dict[str, Entry]]
    """By part, and by the file's name for the layer. Every tensor that changes a weight is in one."""
    configs: dict[str, Json]
    """By part, peft's settings."""

    @staticmethod
    def read(family: PipelineLayout, file: SingleFile) -> "LoraHeader":
        tensors, location = dict(file.header()), file.location
        notes = tensors.pop("__metadata__", None) or {}
        keys = defaultdict[tuple[str, str], dict[str, str]](dict)
        for key, (part, rest) in _owners(family, file).items():
            if not (match := _KEY.fullmatch(rest)):
                raise stray(family, location, f"{key} names no layer")
            name = match["matrix"] or match["factor"]
            if (other := keys[part, match["layer"]].setdefault(_ROLES.get(name, name), key)) != key:
                raise stray(family, location, f"{other} and {key} are for the same layer")
        entries = defaultdict[str, dict[str, Entry]](dict)
        for (part, layer), own in keys.items():
            if problem := _missing_or_extra(own):
                raise stray(family, location, problem)
            if problem := _problem(own, tensors):
                raise unfit(family, location, problem)
            if MAGNITUDES in own and not _is_by_rows(own, tensors):
                cause = f"{own[MAGNITUDES]} has DoRA's magnitudes for the columns, and only those for the rows are read"
                raise stray(family, location, cause, _PLAIN)
            alpha, ranked = own.pop("alpha", None), [name for name in (*RANK_AXES, "lokr_w1_b") if name in own]
            rank = tensors[own[ranked[0]]]["shape"][RANK_AXES.get(ranked[0], 0)] if ranked else None
            entries[part][layer] = Entry(own, alpha, rank)
        return LoraHeader(dict(entries), {part: _config(family, location, notes, part) for part in entries})

    @staticmethod
    def checked(family: PipelineLayout, file: SingleFile) -> "LoraHeader":
        """As `read`, with what the user is told once."""
        header, location = LoraHeader.read(family, file), file.location
        alphas = [entry.alpha for own in header.entries.values() for entry in own.values()]
        if location.name == _PEFT_FILE and not any([*alphas, *header.configs.values()]):
            log.warning(f"{location} has no {_PEFT_CONFIG} beside it, so its alpha is taken to equal its rank.")
        return header

    @property
    def types(self) -> set[str]:
        return {type_of(entry.keys) for own in self.entries.values() for entry in own.values()}

    @property
    def known_rank(self) -> int:
        """The highest, or 0 if only fused layers have that: their tensors may show that each share is lower."""
        layers = [pair for own in self.entries.values() for pair in own.items()]
        ranks = [(one.rank or 0, not _FUSED.search(name)) for name, one in layers if "lokr_w2" not in one.keys]
        rank, known = max(ranks, default=(0, True))
        return rank if known else 0

    def sizes(self, part: str, layer: str, alpha: float | None) -> tuple[float, int]:
        """A layer's alpha and rank. `alpha` is that among the tensors, if it has one there."""
        config, rank = self.configs[part], self.entries[part][layer].rank
        if alpha is not None:
            return (alpha, rank) if rank else (1.0, 1)  # LyCORIS does not scale whole matrices, and peft does
        rank = rank or int(_for_layer(config, "rank_pattern", layer, config.get("r", 1)))
        usual = config["lora_alpha"] if "lora_alpha" in config else config.get("alpha", rank)
        alpha = _for_layer(config, "alpha_pattern", layer, usual)
        return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha, rank


def _for_layer(config: Json, key: str, layer: str, usual: float) -> float:
    special = (one for pattern, one in (config.get(key) or {}).items() if layers_called(pattern).fullmatch(layer))
    return float(next(special, usual))


def require_plain(family: PipelineLayout, file: SingleFile) -> None:
    """For a run that began when only a plain LoRA's tensors were merged."""
    for entry in (entry for own in LoraHeader.read(family, file).entries.values() for entry in own.values()):
        if (kind := type_of(entry.keys)) != "lora":
            cause = f"{file.location} holds {TITLES[kind]}'s tensors, such as {entry.keys.get(MAGNITUDES, entry.key)}"
            raise JobError(f"{cause}. An earlier release left them out. {_BEGUN}.")


def parts_in(family: PipelineLayout, file: SingleFile) -> set[str]:
    return {part for part, _ in _owners(family, file).values()}


def unfit(family: PipelineLayout, location: Location, cause: str, remedy: str = _ANOTHER) -> JobError:
    return JobError(f"{location} is not a usable adapter for this {family.title} model: {cause}. {remedy}.")


def stray(family: PipelineLayout, location: Location, cause: str, remedy: str = _ANOTHER) -> JobError:
    """For tensors that have no place in the model, in a file whose others may fit."""
    return unfit(family, location, cause, f"{remedy}. {_BEGUN}")


def _owners(family: PipelineLayout, file: SingleFile) -> dict[str, tuple[str, str]]:
    tensors = {key: one for key, one in file.header().items() if key != "__metadata__"}
    others = {key: one for key, one in tensors.items() if not _KEY.fullmatch(key)}
    for kind, pattern in _OTHER_KINDS.items():
        for key in [key for key in others if re.search(pattern, key)]:
            # ComfyUI's extraction writes a difference for every norm and bias, also where none was trained.
            if not (key.endswith((".diff", ".diff_b")) and _is_zero(file.location, others.pop(key))):
                raise stray(family, file.location, f"it holds {kind}, such as {key}", _PLAIN)
            del tensors[key]
    denoiser = expert_files.part_for(family, file)
    return {key: _owner(family, file.location, key, denoiser) for key in tensors}


def _is_zero(location: Location, tensor: Json) -> bool:
    start, end = tensor["data_offsets"]
    return not location.read(8 + int.from_bytes(location.read(0, 8), "little") + start, end - start).strip(b"\0")


def _owner(family: PipelineLayout, location: Location, key: str, denoiser: str) -> tuple[str, str]:
    """The part that a key belongs to, and the rest of the key."""
    bare = _WRAPPERS.sub("", key)
    part, rest = next((part, bare[match.end() :]) for part, prefix in _PREFIXES if (match := re.match(prefix, bare)))
    if part == _LARGE_ENCODER:
        part = next((one for one in family.text_parts if one not in family.clip_parts), part)
    if part and part not in family.text_parts:
        raise stray(family, location, f"{key} adapts a {part}, which it cannot in this model")
    return part or denoiser, rest


def _missing_or_extra(keys: dict[str, str]) -> str | None:
    """Why one layer's tensors are not those of one type of adapter."""
    left = set(keys) - {"alpha", MAGNITUDES}
    for whole, pair in _PRODUCTS[type_of(keys)].items():
        if missing := sorted((needed := {whole} if whole in keys else set(pair)) - left):
            lacking = whole if missing == sorted(pair) and whole.startswith("lokr") else missing[0]
            return f"{min(keys.values())} has no {_SAID.get(lacking, lacking)} matrix beside it"
        left -= needed
    return f"{keys[min(left)]} is a second adapter for its layer" if left else None


def _problem(keys: dict[str, str], tensors: Json) -> str | None:
    """Why one layer's tensors are no adapter."""
    shapes, sizes = {name: tensors[key]["shape"] for name, key in keys.items()}, set()
    for whole, (left, right) in _PRODUCTS[type_of(keys)].items():
        if whole in keys:
            if len(shapes[whole]) < 2 or 0 in shapes[whole]:
                return f"{keys[whole]} has the shape {shapes[whole]}"
            continue
        down, up = shapes[right], shapes[left]
        if min(len(down), len(up)) < 2 or 0 in down or not down[0] == up[1] == math.prod(up[1:]):
            return f"{keys[right]} has the shape {down}, and its {_SAID.get(left, left)} matrix {up}"
        sizes.add((up[0], down[0], math.prod(down[1:])))
    if "hada_w1_a" in keys and len(sizes) > 1:
        return f"{keys['hada_w1_a']} and {keys['hada_w2_a']} are of products with different shapes"
    if rounded := [key for name, key in keys.items() if name != "alpha" and "F" not in tensors[key]["dtype"]]:
        return f"{min(rounded)} is quantised"
    if "alpha" in keys and math.prod(shapes["alpha"]) != 1:
        return f"{keys['alpha']} is not one number"
    return None


def _is_by_rows(keys: dict[str, str], tensors: Json) -> bool:
    """peft's magnitudes always are, though a convolution's have the shape that LyCORIS gives to those of columns."""
    shape = tensors[keys[MAGNITUDES]]["shape"]
    return "dora_scale" not in keys[MAGNITUDES] or math.prod(shape[1:]) == 1


def _config(family: PipelineLayout, location: Location, notes: Json, part: str) -> Json:
    beside = location.name == _PEFT_FILE and (location.parent / _PEFT_CONFIG).exists()
    where = location.parent / _PEFT_CONFIG if beside else f"the note {METADATA} in {location}"
    try:
        stored = json.loads((location.parent / _PEFT_CONFIG).read() if beside else notes.get(METADATA, "{}"))
        # A pipeline saves each part's settings under the part's name, and a lone model saves its own under none.
        config = {key.removeprefix(f"{expert_files.as_in_files(part)}."): one for key, one in stored.items()}
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            layers_called(pattern)
            float(alpha)
        float(config.get("lora_alpha", config.get("alpha", 1)))
        for pattern, rank in {"": config.get("r", 1), **(config.get("rank_pattern") or {})}.items():
            layers_called(pattern)
            if int(rank) < 1:
                raise ValueError(f"a rank is {rank}")
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise JobError(f"The LoRA's alpha is in {where}, which is damaged ({error}). Download it again.") from None
    if re.match("pissa|olora|corda", start := str(config.get("init_lora_weights"))):
        vouch = "If model.path is that changed base, or a run has already trained with this file"
        remedy = f"{_PLAIN}. {vouch}, remove init_lora_weights from {where}"
        raise unfit(family, location, f"it began as {start}, which changes the base too", remedy)
    return config
