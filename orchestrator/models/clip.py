"""Images and texts in one space, by CLIP, SigLIP or any transformers model that embeds both."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models import types
from orchestrator.models.io import hub

T = TypeVar("T")
_AT_ONCE = 32
_REMEDY = "Give the hub id or the folder of a CLIP or SigLIP model"
_PARTS = {
    "weights": ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"),
    "image processor": ("preprocessor_config.json", "processor_config.json"),
    "tokenizer": ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model"),
}


def check(path: str, key: str) -> None:
    """Without torch, and without downloading the weights. `key` is the setting that names the model."""
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.is_absolute() or path.startswith(".") or "://" in path):
        raise JobError(f"{key} {path} is no folder on this machine. {_REMEDY}.")
    commit = None if folder.is_dir() else hub.commit_of(path, None, key)
    try:
        config = json.loads((hub.fetch(path, commit, "config.json") if commit else folder / "config.json").read_bytes())
    except (OSError, ValueError):
        config = None
    if not (isinstance(config, dict) and {"text_config", "vision_config"} <= config.keys()):
        raise JobError(f"{key} {path} has no config.json of a model that embeds images and texts. {_REMEDY}.")
    for part, names in _PARTS.items():
        if not any(hub.has(path, commit, name) if commit else (folder / name).exists() for name in names):
            raise JobError(f"{key} {path} has no {part} ({names[0]}). {_REMEDY}, with all its files.")


class Clip:
    """Embeddings are fp32 rows of length 1, on the host. The product of two is their cosine similarity."""

    def __init__(self, path: str, device: torch.device | str = "cpu") -> None:
        """`path` is a hub id or a folder."""
        from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

        path = os.path.expanduser(path)
        try:
            model, loading = AutoModel.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
            self._tokenizer = AutoTokenizer.from_pretrained(path)
            # torchvision resizes a little otherwise, and a score must not depend on whether a node has it.
            self._processor = AutoImageProcessor.from_pretrained(path, backend="pil")
        except Exception as error:  # each file's reader has errors of its own
            reason = text.first_line(error).rstrip(".")
            raise JobError(
                f"Cannot load the CLIP model {path} ({reason}). {_REMEDY} that every node can read."
            ) from None
        if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
            raise JobError(f"{path} is a {type(model).__name__}, which does not embed images and texts. {_REMEDY}.")
        if missing := sorted(loading["missing_keys"]):  # they would be random
            raise JobError(f"The CLIP model {path} lacks weights, such as {missing[0]}. {_REMEDY}.")
        self._model = model.eval().requires_grad_(False)
        self._length = min(self._tokenizer.model_max_length, model.config.text_config.max_position_embeddings)
        self.to(device)

    def to(self, device: torch.device | str) -> Clip:
        self._model.to(device)
        return self

    def images(self, images: Sequence[Image.Image]) -> types.Tensor:
        def prepare(some: Sequence[Image.Image]) -> Any:
            return self._processor([one.convert("RGB") for one in some], return_tensors="pt")

        return self._embed(images, prepare, self._model.get_image_features)

    def texts(self, texts: Sequence[str]) -> types.Tensor:
        """A text that is too long for the model is cut."""

        def prepare(some: Sequence[str]) -> Any:  # SigLIP reads the last position, so the padding is part of the model
            options = {"padding": "max_length", "truncation": True, "max_length": self._length}
            return self._tokenizer(list(some), return_tensors="pt", **options)

        return self._embed(texts, prepare, self._model.get_text_features)

    def _embed(self, items: Sequence[T], prepare: Callable[[Sequence[T]], Any], features: Any) -> types.Tensor:
        with torch.no_grad():
            rows = [
                features(**prepare(items[at : at + _AT_ONCE]).to(self._model.device)).pooler_output.float().cpu()
                for at in range(0, len(items), _AT_ONCE)
            ]
        return torch.nn.functional.normalize(torch.cat(rows), dim=-1) if rows else torch.zeros(0, 0)
