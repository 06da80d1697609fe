"""What an entry is the output for. The encoder's weights and precision are in the name of its namespace."""

import hashlib
from dataclasses import replace

from orchestrator import registry
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.sources.base import ImageRef, Source
from orchestrator.sources.images import decoding
from orchestrator.sources.user_stages import Stages
from orchestrator.sources.videos import decoding as videos


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def latent_key(source: Source, draw: SampleDraw, bucket: BucketKey, stages: Stages) -> bytes:
    """Paired images are part of the key, because some families keep their latents in the same entry.

    References are not, nor a mask that no stage has made or sees, so mending those encodes no image again.
    """
    fields, staged = draw.sample.fields, stages.key(draw.sample, draw.caption, draw.stage_seed)
    is_seen = any("loss_mask" in one.moved_fields.values() for one in stages.calls)
    if is_seen and source.options.masks_by_alpha:
        staged.append(("alpha",))
    if fields["image"].is_video:
        staged.append(("clip", videos.RENDERING, draw.start, bucket.frames, float(source.options.frame_rate)))
    if len(fields) > 1:
        has_mask = "loss_mask" in fields and (fields["loss_mask"].is_made or is_seen)
        apart = registry.REFERENCES if has_mask else (*registry.REFERENCES, "loss_mask")
        fields = {name: one for name, one in fields.items() if name not in apart}
    identities, crop = [identity(source, one) for _, one in sorted(fields.items())], crop_of(source, draw, bucket)
    return digest(decoding.RENDERING, identities, source.options.conditioning, bucket.size, crop, draw.flip, *staged)


def crop_of(source: Source, draw: SampleDraw, bucket: BucketKey) -> object:
    ref = draw.sample.fields["image"]
    if ref.part or ref.is_video or source.format in ("folder", "webdataset"):
        # Its size was measured, not stated by a table, so crops that cut the same pixels can share an entry.
        return decoding.crop_corner((ref.width, ref.height), bucket.size, draw.crop)
    return draw.crop


def identity(source: Source, ref: ImageRef) -> tuple[object, ...]:
    # A shard's signed address changes from day to day; the query of an image's own URL may be what names it.
    location = ref.path if ref.version == "url" else str(replace(source.locate(ref.path), query=""))
    return location, ref.version, ref.offset, ref.part
