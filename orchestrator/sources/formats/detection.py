"""Which of `registry.FORMATS` a list of files is in."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from orchestrator import registry
from orchestrator.errors import JobError, Unusable
from orchestrator.job import DataSet
from orchestrator.sources.base import ListingWarnings, Source
from orchestrator.sources.files import is_junk
from orchestrator.sources.formats import caption_files, columns, compressed, metadata
from orchestrator.sources.formats.paths import stem_of, suffix_of
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry, Location


def source_for(name: str, options: DataSet, root: Location) -> Source:
    source: Source = registry.load(registry.FORMATS[name].source)(name, options, root)
    return source


def of_one_file(root: Location, entry: Entry, options: DataSet) -> tuple[str, list[Entry]]:
    """A file that the job names itself is known by its content."""
    head = (root / entry.path).read(0, 512)
    if options.format not in ("auto", "hub", "folder"):
        return options.format, [entry]
    if decoding.looks_like_image(head) or suffix_of(entry.path) in decoding.SUFFIXES:
        beside = [stem + suffix for stem in {stem_of(entry.path), entry.path} for suffix in caption_files.SUFFIXES]
        found = [(name, (root / name).stat()) for name in sorted(beside) if (root / name).exists()]
        return "folder", [entry, *(file._replace(path=name) for name, file in found if file)]
    if head.startswith(b"PAR1"):
        return "parquet", [entry]
    if head[257:262] == b"ustar":
        return "webdataset", [entry]
    if b"\xde\xc0\xef\xbe" in head[:32]:
        return "lmdb", [entry]
    for name, (_, endings) in reversed(registry.FORMATS.items()):
        if entry.path.lower().endswith(endings):
            return name, [entry]
    if compressed.plain_name(entry.path).endswith(".txt"):
        return "table", [entry]
    if compressed.plain_name(entry.path).endswith(".json"):
        raise JobError(
            f"{root / entry.path} is JSON, which is read as part of a folder of images. "
            "Give that folder as data.path, with this file in it."
        )
    advice = "Unpack it and give the folder" if head.startswith((b"PK", b"7z", b"Rar!")) else "Give a folder of images"
    raise JobError(
        f"{root / entry.path} is in no known format. {advice}, or Parquet, tar, LMDB, CSV or JSON Lines files."
    )


def of_files(
    root: Location, files: Sequence[Entry], options: DataSet, warnings: ListingWarnings
) -> tuple[str, list[Entry]]:
    """The format of a folder's files, and those of them that belong to it."""
    endings = {name: one.endings for name, one in registry.FORMATS.items() if one.endings}
    last_letters = {ending[-2:] for one in endings.values() for ending in one}  # quick, for a million images
    containers = [entry for entry in files if entry.path[-2:].lower() in last_letters]
    by_format = {name: [one for one in containers if one.path.lower().endswith(endings[name])] for name in endings}
    plain = {entry.path.lower() for entry in by_format["table"] if entry.path.lower().endswith(registry.TABLES)}
    by_format["table"] = [one for one in by_format["table"] if stem_of(one.path.lower()) not in plain]  # no row twice
    name = _detect(root, files, by_format) if options.format in ("auto", "hub") else options.format
    if name == "folder":
        return name, list(files)
    if not (chosen := set(by_format[name])):
        wanted = " or ".join(registry.TABLES if name == "table" else endings[name])
        raise JobError(f"data.format is {name}, but no file in {root} ends in {wanted}. Correct it.")
    for entry in files:
        if entry not in chosen and not entry.path.endswith("lock.mdb"):
            warnings.add(f"files not read as {name} shards", entry.path)
    return name, by_format[name]


def _detect(root: Location, files: Sequence[Entry], by_format: dict[str, list[Entry]]) -> str:
    loose = sum(suffix_of(entry.path) in decoding.SUFFIXES for entry in files)
    # A folder of images may hold an archive of itself, and a folder of shards a preview.
    for name, shards in reversed(by_format.items()):
        if name not in ("parquet", "table") and shards and (len(shards) > loose or _outweigh(shards, files, loose)):
            return name
    tables = [entry for entry in by_format["parquet"] if not (loose and metadata.is_metadata(entry))]
    captioned = any(suffix_of(entry.path) in caption_files.TEXT_SUFFIXES for entry in files) if tables else False
    if tables and (not loose or _describes_images(root, tables[0], captioned)):
        return "parquet"
    # A metadata file among files with odd suffixes describes those files.
    others = len(files) > len(by_format["table"]) + 1 and any(map(metadata.is_metadata, files))
    return "table" if by_format["table"] and not loose and not others else "folder"


def _outweigh(shards: Sequence[Entry], files: Sequence[Entry], loose: int) -> bool:
    """A few previews, far smaller than the shards."""
    image_bytes = sum(entry.size for entry in files if suffix_of(entry.path) in decoding.SUFFIXES)
    return loose <= 3 and sum(entry.size for entry in shards) > 20 * image_bytes + 20_000


def _describes_images(root: Location, entry: Entry, captioned: bool) -> bool:
    """Whether a Parquet file among loose images is the data, and not scores or the addresses that they came from."""
    from orchestrator.sources.formats import parquet

    try:
        schema = parquet.footer(root / entry.path, entry.size, entry.version).schema.to_arrow_schema()
        image = columns.image_column(schema.names, None, "", parquet.embedded(schema)[:1])
    except (Unusable, JobError):
        return False
    has_captions = any(columns.plain(name) in ("text", "caption", "prompt") for name in schema.names)
    return image in parquet.embedded(schema) or (has_captions and not captioned and "url" not in columns.plain(image))


def with_captions(root: Location, chosen: Sequence[Entry]) -> list[Entry]:
    """A pattern names only images, so this adds the caption and metadata files that go with them."""
    stems, found = {stem for entry in chosen for stem in caption_files.stems_for(entry.path)}, set(chosen)
    folders = {
        str(above)
        for folder in {posixpath.dirname(stem) for stem in stems}
        for above in PurePosixPath(folder, "_").parents
    }
    for entry in root.walk():
        beside = suffix_of(entry.path) in caption_files.SUFFIXES and stem_of(entry.path) in stems
        is_above = not beside and (posixpath.dirname(entry.path) or ".") in folders
        if beside or (
            is_above
            and (metadata.is_metadata(entry) or metadata.is_named_for_captions(entry.path))
            and not is_junk(entry.path)
        ):
            found.add(entry)
    return sorted(found)
