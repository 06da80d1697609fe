"""Control images that are computed from the training image, after its crop and flip."""

import numpy as np
from PIL import Image, ImageFilter

from orchestrator.errors import JobError, missing_extra

_CANNY_THRESHOLDS = (100, 200)  # those of the published ControlNets
_BLUR_RADII_A_SIDE = 64


def computed(kind: str, pixels: np.ndarray) -> np.ndarray:
    """Both are (height, width, 3) uint8."""
    if kind == "canny":
        try:
            import cv2
        except ImportError:
            raise JobError(missing_extra("data.conditioning=canny", "edges")) from None
        cv2.setNumThreads(1)  # an actor has one CPU
        return np.repeat(cv2.Canny(np.ascontiguousarray(pixels), *_CANNY_THRESHOLDS)[..., None], 3, axis=2)
    image = Image.fromarray(pixels)
    if kind == "gray":
        return np.asarray(image.convert("L").convert("RGB"))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(min(image.size) / _BLUR_RADII_A_SIDE)))
