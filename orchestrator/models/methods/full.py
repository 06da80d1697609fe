"""Every weight of the denoiser."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.job import Train
from orchestrator.models.method import Method

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn


class Full(Method):
    title, export_formats, freezes_base = "full fine-tune", ("diffusers", "merged"), False

    def memory_remedies(self, train: Train, workers: int) -> list[str]:
        return ["set train.shard=true"] if workers > 1 and not train.shard else []

    def build(self, modules: dict[str, nn.Module], frozen: dtype) -> None:
        pass

    def export(self, weights: Mapping[str, Tensor], format: str, side: int, folder: Path) -> None:
        from orchestrator.models import export

        export.write_pipeline(self.family, export.modules_with(self.family, self.model, weights), side, folder)
