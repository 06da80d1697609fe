"""Indexes stored between epochs and runs, one small file a shard."""

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from orchestrator.errors import ExplainedError
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.sources import pairs
from orchestrator.sources.base import ImageRef, Record, Shard, Source, by_position
from orchestrator.sources.images.decoding import NEEDS_HEIC
from orchestrator.sources.videos.decoding import PROBING
from orchestrator.storage import Entry, Location
from orchestrator.text import redact

FORMAT_VERSION = 1
_READING = 2
"""The first took some masks in tars for samples, and missed some captions there."""
_CONCEALED = "concealed://"
_READING_OPTIONS = {"image_column", "caption_column", "caption_lines"}

Build = Callable[[Shard, Sequence[Record]], list[Record]]


class IndexCache:
    """Losing it costs only time, so a store that fails is passed over."""

    def __init__(self, folder: Location, sources: Sequence[Source]) -> None:
        self._folder, self._sources = folder, sources

    def get(self, shard: Shard, build: Build) -> list[Record]:
        """The stored index if it is current, and otherwise what `build` makes of the shard and the old one."""
        file = self._file(shard)
        fingerprint, earlier = _load(file)
        if fingerprint == shard.fingerprint and self._is_settled(shard, earlier):
            return earlier
        records = build(shard, earlier)
        public = list(map(_public, records))
        is_left_out = not records and self._sources[shard.dataset].options.filter  # only reading all of it told so
        is_of_use = is_left_out or any(not record.skipped for record in records)
        if (fingerprint, earlier) != (shard.fingerprint, public) and is_of_use:
            rows = list(map(_stored, public))
            stored = {"format_version": FORMAT_VERSION, "reading": _READING, "fingerprint": shard.fingerprint}
            with suppress(OSError, ExplainedError):
                file.write(gzip.compress(json.dumps(stored | {"records": rows}).encode(), 1))
        return records

    def _is_settled(self, shard: Shard, records: Sequence[Record]) -> bool:
        """A skipped file gets another try, and files that only a table names may have changed unseen."""
        source = self._sources[shard.dataset]
        is_folder = source.format == "folder"
        for record in records:
            if source.stage_columns and not is_folder and not record.skipped and record.columns is None:
                return False
            if any(remark == pairs.MASK_IS_GONE for remark, _ in record.remarks):
                return False
            inside = all(ref.is_embedded for ref in record.fields.values())
            # What is wrong inside an unchanged shard stays wrong, unless a missing decoder is installed.
            if record.skipped and (not inside or record.skipped.endswith(NEEDS_HEIC)):
                return False
            if not (inside or is_folder or all(ref.version == "url" for ref in record.fields.values())):
                return False
            if any(ref.path.startswith(_CONCEALED) or concealed(ref) != ref for ref in record.fields.values()):
                return False  # only the table has the address
        return True

    def _file(self, shard: Shard) -> Location:
        source = self._sources[shard.dataset]
        options = source.options.model_dump(include=_READING_OPTIONS)
        options.update(zip(PAIRED_FIELDS, by_position(source.options.paired_images), strict=False))
        if located := pairs.located(source.options):
            options |= located | {"missing_masks": source.options.missing_masks}
        if source.options.encoding:
            options["encoding"] = source.options.encoding
        if source.options.reads_videos:
            options["videos"] = PROBING
        if source.options.filter:
            options["filter"] = source.options.filter
        if source.stage_columns and source.format != "folder":  # which reads them at each launch
            options["columns"] = source.stage_columns
        reading = [str(source.root), source.format, options]
        return self._folder / f"{_digest(json.dumps(reading, sort_keys=True))}/{_digest(shard.name)}.json.gz"


def _public(record: Record) -> Record:
    """Columns with a password or a signature are not stored, and so are read again."""
    is_secret = record.columns and "://" in (written := json.dumps(record.columns)) and redact(written) != written
    fields = {name: concealed(ref) for name, ref in record.fields.items()}
    return record._replace(fields=fields, columns=None if is_secret else record.columns)


def _stored(record: Record) -> tuple[object, ...]:
    """Without a still's length, and without columns where it has none."""
    row = (*record[:2], {name: ref if ref.is_video else ref[:-1] for name, ref in record.fields.items()}, *record[3:])
    return row[:-1] if record.columns is None else row


def concealed(ref: ImageRef) -> ImageRef:
    """As an index stores it: an address with a password or a signature only as a digest, without the password."""
    if "://" not in ref.path or redact(ref.path) == ref.path:
        return ref
    return ref._replace(path=_CONCEALED + _digest(re.sub(r"://[^/]*@", "://", ref.path, count=1)))


def _may_be_misread(record: Record) -> bool:
    """By the first reading."""
    image = record.fields.get("image")
    in_tar = image is not None and (image.offset is not None or image.part.isdigit())
    return in_tar and (not record.captions or bool(record.skipped) or record.id.rpartition("/")[2].count(".") > 1)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()


def _load(file: Location) -> tuple[str | None, list[Record]]:
    try:
        stored = json.loads(gzip.decompress(file.read()))
        if stored["format_version"] != FORMAT_VERSION:
            return None, []
        records = []
        for sample_id, captions, fields, file, *rest in stored["records"]:
            refs = {name: ImageRef(*ref) for name, ref in fields.items()}
            record = Record(sample_id, tuple(captions), refs, Entry(*file) if file else None, *rest)
            records.append(record._replace(remarks=tuple(map(tuple, record.remarks))))
        is_current = stored.get("reading", 1) >= _READING or not any(map(_may_be_misread, records))
        return stored["fingerprint"] if is_current else None, records
    except (OSError, ExplainedError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        return None, []
