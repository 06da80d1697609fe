"""Qwen-Image-Edit Plus, the releases 2509 and 2511: several references, which the text encoder sees at a small size."""

import math

from orchestrator.models.families.qwen_image_edit import QwenImageEdit, Size

_SEEN_AREA, _SEEN_MULTIPLE = 384 * 384, 32  # the pipeline's, whose module cannot be imported without torch


class QwenImageEditPlus(QwenImageEdit):
    title = "Qwen-Image-Edit Plus"
    pipelines = ("QwenImageEditPlusPipeline",)
    max_references = 10

    def seen_size(self, reference: Size) -> Size:
        ratio = reference[0] / reference[1]
        width = math.sqrt(_SEEN_AREA * ratio)
        return round(width / _SEEN_MULTIPLE) * _SEEN_MULTIPLE, round(width / ratio / _SEEN_MULTIPLE) * _SEEN_MULTIPLE

    def dimensions(self, reference: Size, area: int) -> Size:
        return self.seen_size(reference) if area == _SEEN_AREA else reference
