"""Users' text on its way in (any usual encoding) and out (never a terminal command, never a credential)."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r"(\b[a-z][a-z0-9+]*://)[^/\s]+@", re.IGNORECASE)
_QUERY_VALUE = re.compile(r"([?&](?!endpoint_override=|region=|scheme=|anonymous=)[\w.%-]+=)[^&\s'\")]+")


def encoding_of(head: bytes) -> str | None:
    """The encoding that a file's first bytes give away, if they do."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: the zero bytes of spaces and Latin letters fall on one side.
    even, odd = head[0:1024:2].count(0), head[1:1024:2].count(0)
    if max(even, odd) > 4 * min(even, odd) and 4 * max(even, odd) >= min(len(head), 1024) // 2:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def decode(data: bytes) -> str:
    """Text as an editor shows it: UTF-8, -16 or -32, else Windows-1252, with plain newlines."""
    if encoding := encoding_of(data):
        text = data.decode(encoding, errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def redact(text: str) -> str:
    """Hide the passwords and query values (signatures, tokens) of the URLs in `text`."""
    text = _USER_INFO.sub(r"\1***@", text)
    return _QUERY_VALUE.sub(r"\1***", text) if "://" in text or "url:" in text else text


def printable(text: str) -> str:
    """One line that a terminal only displays: control characters are spelt out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), redact(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def size(number: float) -> str:
    """Bytes, in decimal units."""
    unit, name = next((one for one in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if number >= one[0]), (1e3, "kB"))
    return f"{number / unit:.1f} {name}"
