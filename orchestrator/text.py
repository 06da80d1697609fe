"""Users' text on its way in (any usual encoding) and out (never a terminal command, never a credential)."""

import os
import re

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and -32 only after their mark
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r"(\b[a-z][a-z0-9+]*://)(?:[^/\s]+|[^/\s:]+:(?!\d+/)[^\s@]+)@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]*[^\s'\".,:;)])")
_HARMLESS = ("endpoint_override", "region", "scheme", "anonymous")
_SECRETS = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def read(data: bytes, encoding: str | None = None) -> tuple[str, bool]:
    """The text, and whether it was recoded: no `encoding` is given, and it is not UTF-8. May raise `UnicodeError`."""
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff"), False
        except UnicodeError:
            raise UnicodeError(f"not in {encoding}, as data.encoding says; correct one of them") from None
    # With no chunk to score, the first encoding that fits is taken. Scores mistake short UTF-8 for Windows-1252.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8, or set data.encoding")
    # UTF-16 without its mark can pass for UTF-8, with zeros between its letters.
    return str(match), match.encoding != "utf_8" or b"\0" in data.rstrip(b"\0")


def decode(data: bytes) -> str:
    """A file of settings, with plain newlines."""
    return with_plain_newlines(read(data)[0])


def with_plain_newlines(text: str) -> str:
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
