"""`{caption: orchestrator.stages:Captioner}`: a caption from the image, by any transformers image-to-text model."""

from typing import Any

from PIL import Image

from orchestrator.lazy import torch
from orchestrator.stages import pretrained


class Captioner:
    batch_size = 8

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
        prompt: str = "Describe this image in one sentence.",
        max_new_tokens: int = 64,
        keep_existing: bool = False,
    ) -> None:
        """`prompt` is for a model with a chat template. With `keep_existing`, a written caption stays."""
        from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

        self.model = pretrained.load(AutoModelForImageTextToText, model, halved=True)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.processor, self.prompt = AutoProcessor.from_pretrained(model), None
        if hasattr(self.processor, "image_processor") and self.processor.chat_template:
            chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
            self.prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
            self.processor.tokenizer.padding_side = "left"
            self.processor.image_processor.do_image_splitting = False  # tiles cost up to 17 times as much
        else:
            self.processor = AutoImageProcessor.from_pretrained(model)
        self.max_new_tokens, self.keep_existing = max_new_tokens, keep_existing

    def __call__(self, caption: list[str], image: list[Image.Image]) -> list[str]:
        kept = [one if self.keep_existing else "" for one in caption]
        bare = [own for own, one in zip(image, kept, strict=True) if not one]
        written = iter(self.describe(bare) if bare else [])
        return [one or next(written) for one in kept]

    def describe(self, images: list[Image.Image]) -> list[str]:
        given: dict[str, Any] = {"images": images}
        if self.prompt:
            given = {"images": [[one] for one in images], "text": [self.prompt] * len(images), "padding": True}
        inputs = self.processor(**given, return_tensors="pt").to(self.model.device, self.model.dtype)
        with torch.inference_mode():
            tokens = self.model.generate(**inputs, max_new_tokens=self.max_new_tokens, do_sample=False)
        if self.prompt and not self.model.config.is_encoder_decoder:  # it repeats the prompt
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        return [" ".join(text.split()) for text in self.tokenizer.batch_decode(tokens, skip_special_tokens=True)]
