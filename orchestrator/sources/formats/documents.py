"""The rows in a JSON file, in the shapes that trainers and scripts give it."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.sources.formats import columns, compressed
from orchestrator.sources.formats.values import Number

MAX_BYTES = 128 << 20
"""Of a metadata file that has to be in memory as a whole."""
BARE_TEXT = "\0text"
"""The column for texts that the file gives no name."""

Rows = list[dict[str, Any]]


def content(file: compressed.File) -> bytes:
    with compressed.opened(file, block_bytes=8 << 20) as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise JobError(f"{file} is over the limit of {MAX_BYTES >> 20} MB. Write it as metadata.jsonl, one row a line.")
    return data


def load(file: compressed.File, encoding: str | None) -> tuple[object, bool]:
    """What it holds, and whether it was recoded. JSON Lines give a list."""
    data = content(file)
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
    try:
        written, recoded = text.read(data, encoding)
        document, end = decoder.raw_decode(written := written.strip() or "[]")
        if end < len(written):  # ControlNet's prompt.json has one object a line
            document = [decoder.decode(line) for line in written.split("\n") if line.strip()]
    except UnicodeError as error:
        raise JobError(f"{file} is {error}.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{file} is not valid JSON ({text.first_line(error)}). Correct it or remove it.") from None
    except MemoryError:
        raise JobError(
            f"There is too little memory to read {file}. Write it as metadata.jsonl, one row a line."
        ) from None
    return document, recoded


def readings(document: object, image_column: str, outermost: bool = True) -> Iterator[Rows]:
    """Each way to read it as rows. Only the names in them can tell which is meant."""
    if isinstance(document, list):
        yield [row for row in document if isinstance(row, dict)]
        yield [_row(image_column, *pair) for pair in document if isinstance(pair, list) and len(pair) == 2]
    elif isinstance(document, dict):
        yield _coco(document.get("images"), document.get("annotations"))
        yield [_row(image_column, name, value) for name, value in document.items()]
        yield [row for row in document.values() if isinstance(row, dict)]  # keyed by a number or a hash
        if any(columns.plain(name) in columns.KNOWN for name in itertools.islice(document, 100)):  # as pandas writes
            cells = [list(one.values()) if isinstance(one, dict) else one for one in document.values()]
            if all(isinstance(one, list) and len(one) == len(cells[0]) for one in cells):
                yield [dict(zip(document, row, strict=True)) for row in zip(*cells, strict=True)]
        for value in itertools.islice(document.values(), 16 if outermost else 0):
            yield from readings(value, image_column, outermost=False)


def _row(image_column: str, name: object, value: object) -> dict[str, Any]:
    if isinstance(value, dict):
        others = {key: cell for key, cell in value.items() if columns.plain(key) != columns.plain(image_column)}
        return {image_column: name, **others}
    items = value if isinstance(value, list) else [value]
    # A number is a class, a size or a score.
    return {image_column: name} | ({} if any(isinstance(one, Number | bool) for one in items) else {BARE_TEXT: value})


def _coco(images: object, annotations: object) -> Rows:
    if not isinstance(images, list) or not isinstance(annotations, list):
        return []
    names = {str(one.get("id")): one.get("file_name") for one in images if isinstance(one, dict)}
    described = (one for one in annotations if isinstance(one, dict) and "caption" in one)
    return [{"file_name": names.get(str(one.get("image_id"))), "caption": one["caption"]} for one in described]
