"""`{control: orchestrator.stages:Depth}`: a depth map for a ControlNet, in which near is white."""

from PIL import Image

from orchestrator.lazy import torch
from orchestrator.models.types import Tensor
from orchestrator.stages import pretrained


class Depth:
    def __init__(self, model: str = "depth-anything/Depth-Anything-V2-Small-hf", invert: bool = False) -> None:
        """`invert` is for a model that gives distances, as the metric ones do."""
        from transformers import AutoImageProcessor, AutoModelForDepthEstimation

        self.model = pretrained.load(AutoModelForDepthEstimation, model)
        self.processor, self.invert = AutoImageProcessor.from_pretrained(model), invert

    def __call__(self, image: Image.Image) -> Tensor:
        """One image at a time, since these models keep each one's shape. The stream scales the map to fit."""
        with torch.inference_mode():
            inputs = self.processor(image, return_tensors="pt").to(self.model.device)
            depth: Tensor = self.model(**inputs).predicted_depth[0]
        depth = (depth - depth.min()) / (depth.max() - depth.min()).clamp(min=1e-8)
        return 1 - depth if self.invert else depth
