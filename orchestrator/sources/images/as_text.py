"""Image and video files written as text: base64 in either alphabet, `data:` URIs, and Python's spelling of bytes."""

import binascii
import re
import string
from contextlib import suppress
from urllib.parse import unquote

from orchestrator.errors import Unusable
from orchestrator.sources import videos
from orchestrator.sources.images import decoding

MAX_CHARACTERS = 1 << 26
"""Of a table's line with its images."""

_LONGEST_PATH = 4096
_OTHER_SIGNATURES = re.compile(rb"\0\0\0\x0cjP  |\xffO\xffQ|P[456]\s+[#\d]")  # JPEG 2000 and PPM
_DATA_URI = re.compile(r"data:[^,]{0,200};\s?base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]*+[=\s]*+")
_ALPHABET = f"{string.ascii_letters}{string.digits}+/-_\\".encode()  # JSON may escape the slashes and line breaks
_RUN = re.compile(r"(?<![\w+/\\-])[\w+/\\-]{256}", re.ASCII)
# pandas writes a cell of bytes, or Hugging Face's {bytes, path}, to a CSV as Python prints it.
_PRINTED = re.compile(r"""(?:\{'bytes': )?b(['"])(.*)\1(?:, 'path': [^{]*\})?""", re.DOTALL)
_STANDARD = bytes.maketrans(b"-_", b"+/")


def is_image(data: bytes) -> bool:
    return decoding.looks_like_image(data[:16]) or bool(_OTHER_SIGNATURES.match(data))


def is_file(data: bytes) -> bool:
    """Of an image or a video."""
    return is_image(data) or videos.looks_like_video(data[:16])


def holds_image(text: str) -> bool:
    """By its start, so a damaged image counts. `/9j/4AAQ.jpg` starts as a JPEG does, but is a path."""
    start = text[:_LONGEST_PATH].strip()
    if _DATA_URI.match(start) or start.startswith(("b'", 'b"', "{'bytes': b")):
        return start[0] in "dD" or text.rstrip().endswith(("'", '"', "}"))
    is_text = len(text) > _LONGEST_PATH or (len(start) >= 32 and _BASE64.fullmatch(start))
    return bool(is_text) and _starts_as_image(start)


def holds_bare_video(text: str) -> bool:
    """In base64, and not in a `data:` URI."""
    return holds_image(text) and videos.looks_like_video(_head(text[:_LONGEST_PATH].strip()))


def file_or_link(text: str) -> bytes | str:
    """The file that the text spells out, or else the text itself. No reason to skip it repeats the text."""
    if not holds_image(text):
        if len(text) > _LONGEST_PATH and "://" not in text[:20]:
            raise Unusable("is too long for a path, and is not an image in base64")
        return text
    text = text.strip()
    try:
        if printed := _PRINTED.fullmatch(text):
            return file_in(printed[2].encode("ascii").decode("unicode_escape").encode("latin-1"))
        if uri := _DATA_URI.match(text):
            text = unquote(text[uri.end() :])
        return _decoded(text)
    except ValueError:
        raise Unusable("holds damaged base64") from None


def file_in(data: bytes) -> bytes:
    """For a cell of bytes, which may be base64 too."""
    if is_file(data) or not holds_image(data[: _LONGEST_PATH + 1].decode("latin-1")):
        return data
    found = file_or_link(data.decode("latin-1"))
    return found if isinstance(found, bytes) else data


def fits(line: str, most: int) -> bool:
    """Whether a line is within `MAX_CHARACTERS`, has an image in base64, and at most `most` other characters."""
    if len(line) > MAX_CHARACTERS:
        return False
    # A damaged image may have lost its signature. It is for its own row to be skipped, not the table refused.
    if not any(_starts_as_image(run[0]) or len(set(run[0])) > 32 for run in _RUN.finditer(line, 0, most)):
        return False
    return len(line.encode("ascii", "replace").translate(None, _ALPHABET)) <= most


def _starts_as_image(text: str) -> bool:
    return is_file(_head(text))


def _head(text: str) -> bytes:
    with suppress(ValueError):
        return _decoded(text[:64].replace("\\/", "/")[:24])
    return b""


def _decoded(text: str) -> bytes:
    """Strictly, since a stray character that was passed over would shift all the bytes after it."""
    bare = text.encode("ascii").translate(_STANDARD, b" \t\r\n").rstrip(b"=")
    return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
