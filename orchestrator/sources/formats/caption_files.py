"""The file beside an image that holds its caption, as text or under a key of a JSON object."""

import json
from collections.abc import Container, Iterable, Iterator, Sequence

from orchestrator.job import DataSet
from orchestrator.sources.base import Record
from orchestrator.sources.formats import columns, companions
from orchestrator.sources.formats.columns import Captions
from orchestrator.sources.formats.paths import is_video, loosely, stem_of, suffix_of
from orchestrator.storage import Entry

TEXT_SUFFIXES = (".txt", ".caption", ".text", ".prompt")
"""The best first."""
SUFFIXES = (*TEXT_SUFFIXES, ".json")
_UNMARKED = "its JSON is UTF-16 without a byte order mark; save it as UTF-8, or set data.encoding"


def stems_for(image: str) -> Iterator[str]:
    """What an image's caption file may be called before its suffix, the best first."""
    yield (stem := companions.stem_of(image))
    yield image
    yield f"{stem}.caption"
    yield f"{stem}_caption"
    yield companions.subject_of(stem)


def beside(images: Iterable[Entry], files: Sequence[Entry], thumbnails: Container[str] = ()) -> dict[str, Entry]:
    """Each image's file among those of one kind. Of `thumbnails`, `fox.jpg` leaves `fox.txt` to `fox.mp4`."""
    exact: dict[str, Entry] = {}
    for entry in files:
        rival = exact.setdefault(stem := stem_of(entry.path), entry)
        if rival is not entry and SUFFIXES.index(suffix_of(entry.path)) <= SUFFIXES.index(suffix_of(rival.path)):
            exact[stem] = entry
    stems = {entry.path: companions.stem_of(entry.path) for entry in images} if files else {}
    videos = {loosely(stem) for path, stem in stems.items() if is_video(path)} if thumbnails else set()
    stems |= {path: path for path, stem in stems.items() if path in thumbnails and loosely(stem) in videos}
    found = {path: exact[stem] for path, stem in stems.items() if stem in exact}
    # `IMG.JPG` finds `img.txt` or `IMG.JPG.txt`, unless that file has an image of exactly its name.
    strays = {stem: exact[stem] for stem in sorted(exact.keys() - stems.values())}
    loose = {loosely(stem): file for stem, file in strays.items()}
    for path in stems if strays else ():
        if path not in found:
            names = [path] if path in thumbnails else stems_for(path)
            others = (strays.get(stem) or loose.get(loosely(stem)) for stem in names)
            if file := next(filter(None, others), None):
                found[path] = file
    return found


def added_to(record: Record, data: bytes, file: str, options: DataSet) -> Record:
    """The record with the captions in its caption file. A JSON object that holds none leaves it as it is."""
    if suffix_of(file) != ".json":
        return columns.file_captions(data, file, options).add_to(record)
    found = from_json(data, file, options)
    if found is None and data.strip():
        return record._replace(skipped="its caption file is not a valid JSON object")
    return found.add_to(record) if found and (found.texts or found.skipped) else record


def from_json(data: bytes, file: str, options: DataSet) -> Captions | None:
    """None for a file that is no JSON object."""
    if (whole := columns.captions_of(data, file, options.encoding)).skipped:
        return whole
    try:
        fields = json.loads("".join(whole.texts), parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return Captions(skipped=_UNMARKED) if data.startswith((b"{\0", b"\0{")) else None
    if not isinstance(fields, dict):
        return None
    wanted = [options.caption_column] if options.caption_column else ("caption", "text", "prompt", "captions")
    cells = (fields.get(columns.named(fields, name) or "") for name in wanted)
    found = (columns.captions_of(cell, file, None, bool(whole.recoded)) for cell in cells)
    return next((captions for captions in found if captions.texts), Captions())
