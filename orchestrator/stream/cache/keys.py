"""What an entry is the output for. The encoder's weights and precision are in the name of its shelf."""

import hashlib
from dataclasses import replace

from orchestrator.schedule import Bucket, Visit
from orchestrator.sources import images
from orchestrator.sources.base import Picture, Source
from orchestrator.sources.own_code import Stages


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def latent_key(source: Source, visit: Visit, bucket: Bucket, stages: Stages) -> bytes:
    """A control image is part of the key, because some families keep its latents in the same entry."""
    picture = visit.sample.images["image"]
    crop: object = visit.crop
    if picture.part or source.format in ("folder", "webdataset"):
        # Its size was measured, not stated by a table, so crops that cut the same pixels can share an entry.
        crop = images.crop_corner((picture.width, picture.height), bucket, visit.crop)
    identities = [_identity(source, one) for _, one in sorted(visit.sample.images.items())]
    staged = stages.key(visit.sample, visit.caption, visit.draw)
    return digest(images.RENDERING, identities, source.options.conditioning, tuple(bucket), crop, visit.flip, *staged)


def _identity(source: Source, picture: Picture) -> tuple[object, ...]:
    # A shard's signed address changes from day to day; the query of an image's own URL may be what names it.
    location = picture.path if picture.version == "url" else str(replace(source.locate(picture.path), query=""))
    return location, picture.version, picture.offset, picture.part


def text_key(caption: str) -> bytes:
    return digest(caption)
