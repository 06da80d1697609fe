"""A single file's tensors, each of which is read, and multiplied by any scale, when it is computed."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.models.io import scales
from orchestrator.models.io.deferred import Deferred
from orchestrator.models.io.tensor_files import DTYPES, StoredTensor
from orchestrator.models.types import Json
from orchestrator.storage import Location


def tensors(path: Path, header: Json, title: str) -> dict[str, Tensor]:
    """The weights among the entries of `header`. `title` names the file in an error."""
    file, scale_of = Location.parse(path), scales.find(header, title)
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    stored = {
        name: StoredTensor(file, start + entry["data_offsets"][0], DTYPES[entry["dtype"]], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__" and entry["dtype"] in DTYPES
    }
    if wrong := [name for name, one in stored.items() if one.end != start + header[name]["data_offsets"][1]]:
        raise JobError(f"{title} is damaged: {wrong[0]} is not of the size that its header gives. Download it again.")

    def read(tensor: StoredTensor) -> Tensor:
        try:
            return tensor.read()
        except OSError as error:
            raise JobError(f"Cannot read {title}: {error.strerror or error}. Restore it.") from None

    def weight(name: str, rows: range | None = None) -> Tensor:
        values = read(stored[name].rows(rows) if rows else stored[name])
        if name not in scale_of:
            return values.to(dtype_of(name))
        if not (scale := read(stored[scale_of[name]])).isfinite().all():
            raise scales.damaged(title, f"{scale_of[name]} holds NaN or infinity")
        return scales.applied(values, scale[rows.start : rows.stop] if rows and scale.numel() > 1 else scale)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if name in scale_of or header[name]["dtype"] in scales.FP8 else stored[name].dtype

    def deferred(name: str) -> Tensor:
        compute: Callable[..., Tensor] = partial(weight, name)
        return Deferred(torch.empty(stored[name].shape, dtype=dtype_of(name), device="meta"), compute, compute)

    for name in (name for name in stored if name.endswith(".comfy_quant")):
        try:
            settings = json.loads(read(stored[name]).numpy().tobytes())
        except (ValueError, TypeError, RecursionError):
            raise scales.damaged(title, f"{name} cannot be read") from None
        scales.check_settings(settings, name.removesuffix(".comfy_quant"), title)
    return {name: deferred(name) for name in stored if scales.is_weight(name)}
