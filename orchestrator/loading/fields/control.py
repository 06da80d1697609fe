"""A ControlNet's image: a paired file, or computed from the sample's own."""

import numpy as np

from orchestrator.job import DataSet
from orchestrator.loading.fields import ImageField
from orchestrator.models.family import Family
from orchestrator.sources.images import conditioning
from orchestrator.sources.user_stages import Stages


class Control(ImageField):
    def is_read_by(self, family: Family) -> bool:
        return family.control is not None

    def compute(self, image: np.ndarray, options: DataSet) -> np.ndarray | None:
        if not (kind := options.conditioning):
            return None
        if image.ndim == 4:
            return np.stack([conditioning.computed(kind, frame) for frame in image])
        return conditioning.computed(kind, image)

    def needs_image(self, options: DataSet, stages: Stages) -> bool:
        return options.conditioning is not None or super().needs_image(options, stages)
