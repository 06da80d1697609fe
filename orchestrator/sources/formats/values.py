"""Cells of CSV and JSON as numbers, text or truth, and any cell as a stage takes it."""

import base64
import datetime
import decimal
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from orchestrator import text
from orchestrator.sources.formats import columns

TYPED_BY_ROWS = 1000
"""The first rows of a CSV file tell which of its columns are text."""
MAX_JSON_BYTES = 16 << 20
NO_OBJECT = f"its columns are not in a valid JSON object of up to {MAX_JSON_BYTES >> 20} MB"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_CODE = re.compile(r"0\d|\+|\d{21}")  # such as 007, or a telephone number
_MISSING = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_MAX_DEPTH = 32


class Number(str):
    """A number of JSON as it is written, so that a caption of 1.10 stays that."""


def json_object(data: bytes, encoding: str | None) -> dict[str, object] | None:
    if len(data) > MAX_JSON_BYTES:
        return None
    try:
        written = text.read(data, encoding)[0]
        found = json.loads(written, parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def is_blank(cell: object) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: object) -> bool:
    """Whether it is a word that stands for no value, where a number would be."""
    return isinstance(cell, str) and cell.strip().lower() in _MISSING


def number_in(cell: object) -> int | float | None:
    if isinstance(cell, str):
        if not _NUMBER.fullmatch(cell := cell.strip()):
            return None
        return int(cell) if len(cell) <= 20 and cell.lstrip("+-").isdigit() else float(cell)
    if isinstance(cell, decimal.Decimal):
        return float(cell)
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None


def text_in(cell: object) -> str | None:
    if isinstance(cell, datetime.date):
        return str(cell)
    if not isinstance(cell, str) or isinstance(cell, Number):
        return None
    return cell.strip().encode(errors="replace").decode()  # JSON can spell half a character


def truth_in(cell: object) -> bool | None:
    return _TRUTHS.get(str(cell).strip().lower()) if isinstance(cell, str | int) else None


def shown(cell: object) -> str:
    return text.redact(json.dumps(plain(cell), ensure_ascii=False))[:80]


def plain(cell: object, depth: int = 0) -> object:
    """As JSON has it."""
    if isinstance(cell, Number | decimal.Decimal):
        cell = int(cell) if isinstance(cell, str) and cell.lstrip("-").isdigit() and len(cell) < 999 else float(cell)
    if cell is None or depth > _MAX_DEPTH or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    if isinstance(cell, str | int | float):
        return cell
    if isinstance(cell, Mapping):
        return {str(key): plain(one, depth + 1) for key, one in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(one, depth + 1) for one in cell]
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def _of_csv(cell: object) -> object:
    if is_blank(cell) or is_missing(cell):
        return None
    if not isinstance(cell, str) or _CODE.match(word := cell.strip().lower()):
        return cell
    return word == "true" if word in ("true", "false") else cell if (number := number_in(word)) is None else number


def text_columns(rows: Iterable[Mapping[str, object]]) -> frozenset[str]:
    """Of a CSV file. In a column of titles, 1984 is text too."""
    first = itertools.islice(rows, TYPED_BY_ROWS)
    return frozenset(name for row in first for name, cell in row.items() if isinstance(_of_csv(cell), str))


def for_stages(cells: Mapping[str, object], wanted: Sequence[str], texts: Collection[str] | None) -> dict[str, object]:
    """`texts` are the `text_columns` of a CSV file, and None for a format with types."""
    found = {}
    for name in wanted:
        cell = cells.get(column := name if name in cells else columns.named(cells, name) or "")
        found[name] = plain(cell if texts is None else (cell or None) if column in texts else _of_csv(cell))
    return found
