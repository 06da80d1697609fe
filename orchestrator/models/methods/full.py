"""Every weight of the denoiser."""

from pathlib import Path

from orchestrator.job import Train
from orchestrator.models import export
from orchestrator.models.method import Method
from orchestrator.models.types import Inputs, Module, dtype


class Full(Method):
    title, export_formats, freezes_base = "full fine-tune", ("diffusers", "merged"), False
    builds_on_outline = True

    def memory_remedies(self, train: Train, workers: int) -> list[str]:
        return ["set train.shard=true"] if workers > 1 and not train.shard and train.optimizer == "adamw" else []

    def build(self, modules: dict[str, Module], frozen: dtype) -> None:
        pass

    def export(self, weights: Inputs, format: str, side: int, folder: Path) -> None:
        modules = export.modules_to_save(self.family, self.model, weights, self.export_dtype, self.seed)
        export.write_pipeline(self.family, modules, side, folder, self.export_dtype)
