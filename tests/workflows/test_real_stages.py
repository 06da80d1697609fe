"""The ready stages for which published weights are downloaded."""

from PIL import Image, ImageDraw, ImageEnhance

from testing import weights
from testing.helpers import inspected, real_images, write


def test_the_captioner_says_what_is_in_each_picture_of_a_batch(tmp_path):
    for colour in ("red", "blue"):
        image = Image.new("RGB", (256, 192), "white")
        ImageDraw.Draw(image).ellipse((58, 26, 198, 166), colour)
        write(tmp_path / f"{colour}.png", image)
    args = f"{{model: '{weights.folder_of(weights.CAPTIONER)}', max_new_tokens: 16}}"
    rows = inspected(tmp_path, f"data.stages=[{{caption: 'orchestrator.stages:Captioner', args: {args}}}]")
    for colour in ("red", "blue"):
        assert colour in rows[f"{colour}.png"]["caption"] and "Describe" not in rows[f"{colour}.png"]["caption"]


def test_edited_copies_of_photographs_are_found_and_other_photographs_stay(tmp_path):
    edits = [
        lambda image: image.reduce(2),
        lambda image: image.crop((image.width // 20, image.height // 20, *image.size)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    ]
    for number, file in enumerate(sorted((real_images("photos") / "images").iterdir())[:12]):
        (image := Image.open(file).convert("RGB")).save(tmp_path / f"{number:02d}.png", compress_level=1)
        if number < 6:
            edits[number % 3](image).save(tmp_path / f"{number:02d}-copy.jpg", quality=70)
    args = f"{{model: '{weights.folder_of(weights.EMBEDDER)}'}}"
    rows = inspected(tmp_path, f"data.stages=[{{filter: 'orchestrator.stages:NearDuplicates', args: {args}}}]")
    assert sorted(int(name[:2]) for name, row in rows.items() if not row["skipped"]) == list(range(12))
