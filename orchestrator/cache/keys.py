"""What an entry is the output for. The encoder's weights and precision are in the name of its namespace."""

import hashlib
from dataclasses import replace

from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.sources.base import ImageRef, Source
from orchestrator.sources.images import decoding
from orchestrator.sources.user_stages import Stages


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def latent_key(source: Source, draw: SampleDraw, bucket: BucketKey, stages: Stages) -> bytes:
    """A control image is part of the key, because some families keep its latents in the same entry."""
    picture = draw.sample.fields["image"]
    crop: object = draw.crop
    if picture.part or source.format in ("folder", "webdataset"):
        # Its size was measured, not stated by a table, so crops that cut the same pixels can share an entry.
        crop = decoding.crop_corner((picture.width, picture.height), bucket, draw.crop)
    identities = [_identity(source, one) for _, one in sorted(draw.sample.fields.items())]
    staged = stages.key(draw.sample, draw.caption, draw.stage_seed)
    return digest(decoding.RENDERING, identities, source.options.conditioning, tuple(bucket), crop, draw.flip, *staged)


def _identity(source: Source, picture: ImageRef) -> tuple[object, ...]:
    # A shard's signed address changes from day to day; the query of an image's own URL may be what names it.
    location = picture.path if picture.version == "url" else str(replace(source.locate(picture.path), query=""))
    return location, picture.version, picture.offset, picture.part


def text_key(caption: str) -> bytes:
    return digest(caption)
