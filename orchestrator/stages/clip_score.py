"""`{filter: orchestrator.stages:ClipScore}`: keep the samples whose caption fits their image."""

from PIL import Image

from orchestrator.models.clip import Clip
from orchestrator.stages import pretrained


class ClipScore:
    batch_size = 32
    min_score = 0.2

    def __init__(self, model: str = "openai/clip-vit-base-patch32", text: str | None = None) -> None:
        """With `text`, each image is compared with that, in place of its caption."""
        self.clip, self.text = Clip(model, pretrained.device()), text

    def __call__(self, image: list[Image.Image], caption: list[str]) -> list[float]:
        """Cosine similarities. They are kept, so another `min_score` runs no model."""
        texts = self.clip.texts([self.text] if self.text else caption)
        return (self.clip.images(image) * texts).sum(-1).tolist()
