"""Every format, family, method, objective, field and encoder. To add one, write its file and give it a line here.

Classes are named by string, so that a process imports only those that it uses.
"""

import pkgutil
from typing import Any, NamedTuple


class FormatEntry(NamedTuple):
    source: str
    endings: tuple[str, ...] = ()
    """Of the files that it is detected by."""


class FieldEntry(NamedTuple):
    field: str
    paired: str | None = None
    """For an image that the data pairs with each sample's own: the help of the key `data.NAME`, which locates it."""


COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
TABLES = (".jsonl", ".ndjson", ".csv", ".tsv")

# Where a folder has the files of several, a later line outranks an earlier one. Tables may only describe other files,
# so Parquet and `table` yield to all.
FORMATS = {
    "folder": FormatEntry("sources.formats.folder:Folder"),
    "parquet": FormatEntry("sources.formats.parquet:Parquet", (".parquet", ".pq", ".parq")),
    "arrow": FormatEntry("sources.formats.arrow:Arrow", (".arrow",)),
    "webdataset": FormatEntry(
        "sources.formats.webdataset:WebDataset", (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
    ),
    "lmdb": FormatEntry("sources.formats.lmdb:Lmdb", ("data.mdb", ".lmdb")),
    "table": FormatEntry(
        "sources.formats.table:Table", tuple(table + packed for table in TABLES for packed in ("", *COMPRESSIONS))
    ),
}

FAMILIES = (
    "models.families.ddpm:Ddpm",
    "models.families.stable_diffusion:StableDiffusion",
    "models.families.sdxl:Sdxl",
    "models.families.pixart:PixArt",
    "models.families.sd3:StableDiffusion3",
    "models.families.flux:Flux",
    "models.families.flux_kontext:FluxKontext",
    "models.families.flux2_klein:Flux2Klein",
    "models.families.flux2_dev:Flux2Dev",
    "models.families.qwen_image:QwenImage",
    "models.families.qwen_image_edit:QwenImageEdit",
    "models.families.qwen_image_edit_plus:QwenImageEditPlus",
    "models.families.z_image:ZImage",
    "models.families.sana:Sana",
    "models.families.krea2:Krea2",
    "models.families.qwen_image21:QwenImage21",
    "models.families.flux3_klein:Flux3Klein",
    "models.families.chroma:Chroma",
    "models.families.ernie_image:ErnieImage",
    "models.families.wan:Wan",
    "models.families.wan_experts:WanExperts",
)

METHODS = {
    "full": "models.methods.full:Full",
    "lora": "models.methods.lora:LoRA",
    "controlnet": "models.methods.controlnet:ControlNet",
}

OBJECTIVES = {
    "diffusion": "models.objectives.diffusion:Diffusion",
    "flow": "models.objectives.flow:Flow",
}

REFERENCES = tuple(f"reference_{number}" for number in range(10))
"""The fields that hold an edit's reference pictures, in their order."""

# Stored listings hold the paired fields by position, so a new one goes last.
FIELDS = {
    "image": FieldEntry("loading.fields.standard:Image"),
    "caption": FieldEntry("loading.fields.standard:Caption"),
    "weights": FieldEntry("loading.fields.standard:Weights"),
    "frames": FieldEntry("loading.fields.standard:Frames"),
    "control": FieldEntry(
        "loading.fields.control:Control",
        "Paired control images: a folder with the same file names, a column, or in a tar a suffix.",
    ),
    "loss_mask": FieldEntry("loading.fields.loss_mask:LossMask"),
    "mask_floor": FieldEntry("loading.fields.loss_mask:MaskFloor"),
    **dict.fromkeys(REFERENCES, FieldEntry("loading.fields.reference:Reference")),
}

# Each name is a folder of the cache.
ENCODERS = {
    "latents": "models.encoders.latents:Latents",
    "text": "models.encoders.text:Text",
    "references": "models.encoders.references:References",
    "masks": "models.encoders.masks:Masks",
    "first_frames": "models.encoders.first_frames:FirstFrames",
}


def load(name: str) -> Any:
    """The class that a line of these tables names."""
    return pkgutil.resolve_name(f"orchestrator.{name}")
