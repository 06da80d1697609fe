"""The file beside an image that holds its caption, as text or under a key of a JSON object."""

import json
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.job import DataSet
from orchestrator.sources.base import Record
from orchestrator.sources.formats import columns, companions
from orchestrator.sources.formats.columns import Captions
from orchestrator.sources.formats.paths import loosely, stem_of, suffix_of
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
    yield companions.subject_of(stem)


class Beside:
    """Finds an image's file among those of one kind."""

    def __init__(self, files: Sequence[Entry], images: Iterable[Entry]) -> None:
        self._exact: dict[str, Entry] = {}
        for entry in files:
            rival = self._exact.setdefault(stem := stem_of(entry.path), entry)
            if rival is not entry and SUFFIXES.index(suffix_of(entry.path)) <= SUFFIXES.index(suffix_of(rival.path)):
                self._exact[stem] = entry
        # `IMG.JPG` finds `img.txt` or `IMG.JPG.txt`, unless that file has an image of exactly its name.
        strays = set(self._exact).difference(companions.stem_of(entry.path) for entry in images) if files else ()
        self._strays = {stem: self._exact[stem] for stem in strays}
        self._loose = {loosely(stem): self._exact[stem] for stem in sorted(strays)}

    def find(self, path: str) -> Entry | None:
        if not self._exact:
            return None
        if (exact := self._exact.get(companions.stem_of(path))) or not self._strays:
            return exact
        found = (self._strays.get(stem) or self._loose.get(loosely(stem)) for stem in stems_for(path))
        return next(filter(None, found), None)


def added_to(record: Record, data: bytes, file: str, options: DataSet) -> Record:
    """The record with the captions in its caption file. JSON that holds none leaves it as it is."""
    if suffix_of(file) != ".json":
        return columns.file_captions(data, file, options).add_to(record)
    found = from_json(data, file, options)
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
