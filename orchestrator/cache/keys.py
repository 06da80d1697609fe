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
    """Paired images are part of the key, because some families keep their latents in the same entry."""
    ref = draw.sample.fields["image"]
    crop: object = draw.crop
    if ref.part or source.format in ("folder", "webdataset"):
        # Its size was measured, not stated by a table, so crops that cut the same pixels can share an entry.
        crop = decoding.crop_corner((ref.width, ref.height), bucket.size, draw.crop)
    identities = [identity(source, one) for _, one in sorted(draw.sample.fields.items())]
    staged = stages.key(draw.sample, draw.caption, draw.stage_seed)
    return digest(decoding.RENDERING, identities, source.options.conditioning, tuple(bucket), crop, draw.flip, *staged)


def identity(source: Source, ref: ImageRef) -> tuple[object, ...]:
    # A shard's signed address changes from day to day; the query of an image's own URL may be what names it.
    location = ref.path if ref.version == "url" else str(replace(source.locate(ref.path), query=""))
    return location, ref.version, ref.offset, ref.part
