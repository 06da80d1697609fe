"""The embeddings are those behind the model's own scores."""

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from orchestrator import JobError
from orchestrator.models import clip
from testing.clip import tiny_clip, tiny_siglip


@pytest.mark.parametrize(("make", "length"), [(tiny_clip, 32), (tiny_siglip, 16)])
def test_embeddings_are_the_models_own(make, length, tmp_path):
    clip.check(path := str(make(tmp_path)), "key")
    images = [Image.effect_noise((20 + at, 30), 40 + at) for at in range(33)]  # grey, and more than one batch
    texts, ours = ["a cat", "a dog " * 50], clip.Clip(path, "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    processor = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")
    pixels = processor([one.convert("RGB") for one in images], return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(path)(**tokens, **pixels)
    torch.testing.assert_close(ours.images(images), theirs.image_embeds)
    torch.testing.assert_close(ours.texts(texts), theirs.text_embeds)


def test_a_model_that_lacks_a_part_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"key .*absent is no folder"):
        clip.check(str(tmp_path / "absent"), "key")
    with pytest.raises(JobError, match="embeds images and texts"):
        clip.check(str(tmp_path), "key")
    weights = load_file(file := tiny_clip(tmp_path) / "model.safetensors")
    del weights["text_projection.weight"]
    save_file(weights, file)
    with pytest.raises(JobError, match="lacks weights, such as text_projection"):
        clip.Clip(str(tmp_path), "cpu")
    file.unlink()
    with pytest.raises(JobError, match="has no weights"):
        clip.check(str(tmp_path), "key")
    with pytest.raises(JobError, match="Cannot load the CLIP model"):
        clip.Clip(str(tmp_path), "cpu")
