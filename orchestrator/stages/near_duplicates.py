"""`{filter: orchestrator.stages:NearDuplicates}`: of images that are nearly the same, keep the first that is drawn."""

from PIL import Image

from orchestrator.lazy import torch
from orchestrator.models.types import Tensor
from orchestrator.stages import pretrained


class NearDuplicates:
    batch_size = 32
    max_similarity = 0.9

    def __init__(self, model: str = "facebook/dinov2-small") -> None:
        """`model` is a vision transformer whose first token stands for the image."""
        from transformers import AutoImageProcessor, AutoModel

        self.model, self.processor = pretrained.load(AutoModel, model), AutoImageProcessor.from_pretrained(model)

    def __call__(self, image: list[Image.Image]) -> Tensor:
        """A vector for each. The stream compares them, so this can run on any number of actors."""
        with torch.inference_mode():
            outputs = self.model(**self.processor(image, return_tensors="pt").to(self.model.device))
        vectors: Tensor = outputs.last_hidden_state[:, 0]
        return vectors
