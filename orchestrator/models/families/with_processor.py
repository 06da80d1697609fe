"""What the families share whose pipeline has a `processor`: a tokenizer and an image processor in one."""

import threading
from pathlib import Path

from orchestrator.models.family import Family, Modules
from orchestrator.models.types import ModelMixin, ModuleDict, Pipeline, Tokenizer, dtype


class WithProcessor(Family):
    def processor(self) -> Tokenizer:
        """Each thread has its own, as with a tokenizer."""
        if (key := ("processor", threading.get_ident())) not in self._tokenizers:
            self._tokenizers[key] = self.parts.tokenizer("processor", padded=False)
        return self._tokenizers[key]

    def load_encoder(self, name: str, precision: dtype) -> ModelMixin | ModuleDict:
        self.processor()  # a damaged one is refused before anything is encoded
        return super().load_encoder(name, precision)

    def encoder_identity(self, name: str) -> str:
        own = super().encoder_identity(name)
        return own if name == "vae" else f"{own}+{self.files.identity(['processor'])}"

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        return super().pipeline({"processor": self.processor(), **dict(modules.items())}, cls)

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        """diffusers would need torchvision to load the processor."""
        return self.pipeline_class().from_pretrained(path, processor=self.processor(), dtype=precision)

    def first_tokens(self, caption: str, count: int) -> str:
        """Their text, for a pipeline that would encode a caption of any length."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        spans = self.processor().tokenizer(caption, **options)["offset_mapping"]
        return caption[: spans[count][0]] if len(spans) > count else caption
