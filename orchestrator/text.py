"""Users' text on its way in (any usual encoding) and out (never a terminal command, never a credential)."""

import codecs
import os
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r"(\b[a-z][a-z0-9+]*://)(?:[^/\s]+|[^/\s:]+:(?!\d+/)[^\s@]+)@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]*[^\s'\".,:;)])")
_HARMLESS = ("endpoint_override", "region", "scheme", "anonymous")
_SECRETS = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Bytes beside a stray one, or the É” of “CAFÉ”, can pass for UTF-8 by chance, so runs are judged whole.
_NOT_UTF8 = re.compile("(?<![^\0-\x7f])[^\0-\x7f]*[\udc80-\udcff][^\0-\x7f]*|(?<=[A-Z])[\u0180-\u07ff](?![^\0-\x7f])")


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


def mended(escaped: str, strict: bool) -> str:
    """UTF-8 that was read with `surrogateescape`, its stray bytes taken as Windows-1252.

    With `strict`, raises `UnicodeError` for what Western text never has, as in Shift-JIS, GBK or Windows-1251.
    """

    def western(match: re.Match[str]) -> str:
        letters = match[0].encode(errors="surrogateescape").decode("cp1252", "replace")
        if strict and (len(letters) > 3 or "\ufffd" in letters):
            raise UnicodeError("not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
        return letters

    return _NOT_UTF8.sub(western, escaped) if _STRAY_BYTE.search(escaped) else escaped


def decode(data: bytes, strict: bool = False) -> str:
    """Text as an editor shows it: UTF-8, -16 or -32, else Windows-1252, with plain newlines."""
    encoding = encoding_of(data) or "utf-8"
    if encoding.startswith("utf-8"):
        text = mended(data.decode(encoding, "surrogateescape"), strict)
    else:
        text = data.decode(encoding, "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def redact(text: str) -> str:
    """Hide this process's credentials, and the passwords and query values (signatures, tokens) of URLs."""

    def hidden(match: re.Match[str]) -> str:
        if "=" not in match[2] and not re.search(r"https?$", text[: match.start()]):
            return match[0]  # a wildcard, or part of an object's name
        parts = [part.partition("=") for part in match[2].split("&")]
        shown = [
            "".join(part) if part[0] in _HARMLESS else f"{part[0]}=***" if part[2].strip("=") else "***"
            for part in parts
        ]
        return match[1] + "&".join(shown)

    for secret in (os.environ.get(name, "") for name in _SECRETS):
        text = text.replace(secret, "***") if len(secret) >= 16 else text  # a short one may be a word in a path
    text = _USER_INFO.sub(r"\1***@", _HUB_TOKEN.sub("***", text))
    return _QUERY.sub(hidden, text)


def printable(text: str) -> str:
    """One line that a terminal only displays: control characters are spelt out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), redact(text))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def size(number: float) -> str:
    """Bytes, in decimal units."""
    unit, name = next((one for one in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if number >= one[0]), (1e3, "kB"))
    return f"{number / unit:.1f} {name}"
