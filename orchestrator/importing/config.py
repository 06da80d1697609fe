"""Another trainer's config, read so that it is known afterwards which of its keys were used."""

import json
import math
import os
import re
import reprlib
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple, TypeVar

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.job import files
from orchestrator.job.bounded import check_size

T = TypeVar("T")
_MAX_BYTES = 16 << 20
SECRET = re.compile(r"(?<![a-z])(token|secrets?|password|credentials?|\w*key(_id)?)$")
"""The names of settings whose values are never copied or shown."""
_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Setting(NamedTuple):
    key: str
    value: str | None = None
    """As it is shown. None where it is unset, or may be a secret."""

    def __str__(self) -> str:
        return self.key if self.value is None else f"{self.key}={self.value}"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise JobError(f"{path} is over 16 MB, which is too large for a config. Give the trainer's config file.")
        return text.decode(data)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}. Give the path of the trainer's config file.") from None
    except UnicodeError:
        raise JobError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None


def read(path: Path) -> Any:
    """The ending tells the syntax, also before another, as in `config.json.example`."""
    content, endings = read_text(path), reversed(path.name.lower().split(".")[1:])
    syntax = next((one for one in endings if one in ("json", "toml", "yaml", "yml", "env")), None)
    if syntax is None:
        raise JobError(f"{path} does not end in .toml, .json, .yaml or .env. Give a trainer's config, or rename it.")
    if syntax in ("yaml", "yml"):
        return files.typed(files.parse(content, str(path)))
    try:
        parse: Any = {"json": json.loads, "toml": tomllib.loads, "env": _variables}[syntax]
        check_size({"": (values := parse(content))})
    except (ValueError, RecursionError) as error:
        kind = "a valid shell file" if syntax == "env" else f"valid {syntax.upper()}"
        hint = " A backslash in a path is written twice." if "\\" in content else ""
        raise JobError(f"{path} is not {kind}: {text.first_line(error)}. Correct it.{hint}") from None
    return values


def _variables(content: str) -> dict[str, str]:
    """Of a shell file, which is not run. `$NAME` is known only from the file itself."""
    found: dict[str, str] = {}
    for word in shlex.split(content, comments=True):
        if match := re.fullmatch(r"(\w+)(\+?)=(.*)", word.lstrip(), re.DOTALL):
            name, known = match[1], {key: one for key, one in found.items() if not SECRET.search(key.lower())}
            value = Template(match[3]).safe_substitute({name: ""} | known)
            found[name] = (f"{found.get(name, '')} {value}" if match[2] else value)[:_MAX_BYTES]
    return found


def words(value: object) -> list[str]:
    """Of a list, or of text as a shell parts it."""
    if isinstance(value, list):
        return [str(one) for one in value]
    try:
        return shlex.split(str(value or "").replace("\\\n", " ").replace("\\", "\\\\"))
    except ValueError:
        raise JobError("A list of arguments in the config has a quotation mark that is not closed. Close it.") from None


def options(line: object) -> dict[str, Any]:
    """`--a=1 --b 2 3 --c`, as a config file would have them."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words(line):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name.replace("-", "_")] = [value] if equals else []
        else:
            values.append(word)
    return {name: own if own[1:] else own[0] if own else True for name, own in found.items()}


def pairs(arguments: Sequence[str]) -> dict[str, str]:
    """`["a=1", "b=2"]`. A word without a name continues the value before it, as in `betas=(0.9, 0.99)`."""
    found, name = dict[str, str](), ""
    for word in arguments:
        name, value = word.split("=", 1) if "=" in word else (name, found.get(name, "") + word)
        found[name := name.strip()] = value
    return found


def is_off(value: object) -> bool:
    return not value or (isinstance(value, str) and bool(re.fullmatch(r"(?i)\s*(false|no|none|off|0\.?0*|)\s*", value)))


class Config:
    """One mapping of a config, by dotted keys. A method that is given several keys takes the first that is set."""

    def __init__(self, values: object, file: Path, label: str = "", whole: str = "$^") -> None:
        """`label` leads its keys in messages. Sections whose names match `whole` count as one key."""
        if not isinstance(values, Mapping):
            raise JobError(f"{label.rstrip('.') or 'The top'} in {file} must hold keys and values. Correct it.")
        self.file, self.label, self._whole = file, label, whole
        self.values = dict(self._flat(values, ""))
        self.used, self.ignored, self.children = set[str](), set[str](), list[Config]()

    def _flat(self, values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, one in values.items():
            opens = isinstance(one, Mapping) and one and not re.fullmatch(self._whole, prefix + key)
            yield from self._flat(one, f"{prefix}{key}.") if opens else [(prefix + key, one)]

    def child(self, values: object, label: str, file: Path | None = None) -> "Config":
        self.children.append(child := Config(values, file or self.file, label, self._whole))
        return child

    def items(self, key: str) -> list["Config"]:
        """The mappings that a key lists."""
        return self.listed(self.take(key) or [], self.label + key)

    def listed(self, values: object, label: str, file: Path | None = None) -> list["Config"]:
        if not isinstance(values, list):
            raise JobError(f"{label} in {file or self.file} must be a list. Correct it.")
        return [self.child(one, f"{label}[{at}].", file) for at, one in enumerate(values)]

    def all(self) -> Iterator["Config"]:
        yield self
        for child in self.children:
            yield from child.all()

    def _first(self, keys: Sequence[str]) -> str | None:
        return next((key for key in keys if self.values.get(key) not in (None, "")), None)

    def peek(self, *keys: str) -> Any:
        """The value, which does not count as used."""
        return None if (key := self._first(keys)) is None else self.values[key]

    def is_on(self, *keys: str) -> bool:
        return not all(is_off(self.values.get(key)) for key in keys)

    def take(self, *keys: str) -> Any:
        if (key := self._first(keys)) is not None:
            self.used.add(key)
            self.ignored |= set(keys)  # the others are overruled
        return self.peek(*keys)

    def ignore(self, pattern: str = ".*") -> None:
        """These keys have no effect in the other trainer either, given the rest of the config."""
        self.ignored |= {key for key in self.values if re.fullmatch(pattern, key, re.DOTALL)}

    def wrong(self, keys: Sequence[str], wanted: str) -> JobError:
        key, value = self._first(keys), reprlib.repr(self.peek(*keys))
        return JobError(f"{self.label}{key} in {self.file} is {value}, but must be {wanted}. Correct it.")

    def text(self, *keys: str, default: str = "") -> str:
        if isinstance(value := self.take(*keys), list | dict):
            raise self.wrong(keys, "text")
        return default if value is None else str(value).strip()

    def flag(self, *keys: str, default: bool = False) -> bool:
        if (value := self.take(*keys)) is not None and str(value).strip().lower() not in _FLAGS:
            raise self.wrong(keys, "true or false")
        return default if value is None else _FLAGS[str(value).strip().lower()]

    def numbers(self, *keys: str, default: Sequence[float] = ()) -> list[float]:
        """Of one, a list, or text such as `512,768`, `512x768` or `(0.9, 0.99)`."""
        if (value := self.take(*keys)) is None:
            return list(default)
        try:
            found = [float(one) for one in re.split(r"\s*[,x]\s*", str(value).replace("'", "").strip("()[], "))]
        except ValueError:
            found = [math.nan]
        if not all(abs(one) < 2**64 for one in found):
            raise self.wrong(keys, "a number")
        return found

    def number(self, *keys: str, default: T = 0) -> float | T:  # type: ignore[assignment]
        if (found := self.numbers(*keys))[1:]:
            raise self.wrong(keys, "one number, with a point before any decimals")
        return found[0] if found else default

    def whole(self, *keys: str, default: T = 0, least: int = 0) -> int | T:  # type: ignore[assignment]
        if (value := self.number(*keys, default=None)) is None:
            return default
        if value % 1 or value < least:
            raise self.wrong(keys, f"a whole number of at least {least}")
        return int(given) if str(given := self.peek(*keys)).isdecimal() else int(value)  # a float would round a seed

    def cite(self, *keys: str) -> list[Setting]:
        """For a note: those of the keys that are set, or else the first, whose default then applies."""
        present = [key for key in keys if self._first([key])]
        return [self.setting(key) for key in present] or [Setting(self.label + keys[0], "(unset)")]

    def setting(self, key: str, is_known: bool = True) -> Setting:
        """Text under a key that is not known may be a secret."""
        self.used.add(key)
        value = self.values[key]
        nested = isinstance(value, list | dict) and "{" in str(value)
        if (
            SECRET.search(key.lower())
            or nested
            or not (is_known or re.fullmatch(r"(?i)true|false|-?[\d.]{1,8}(e-?\d+)?", str(value)))
        ):
            return Setting(self.label + key)
        shown = text.redact(json.dumps(value, ensure_ascii=False, default=str).strip('"'))
        return Setting(self.label + key, shown if len(shown) <= 100 else f"{shown[:97]}...")

    def places(self, written: str) -> list[Path]:
        """Where a path exists. A relative one starts where the trainer was run, which the config does not say."""
        path = os.path.expanduser(written if os.path.exists(written) else written.replace("\\", "/"))
        starts = [Path.cwd(), *list(Path(os.path.abspath(self.file)).parents)[:4]]
        found = (os.path.abspath(start / path) for start in starts if os.path.exists(start / path))
        return list(map(Path, dict.fromkeys(found)))

    def referenced(self, written: str) -> Path | None:
        """A file that the config names. One from another machine may lie beside it."""
        found = [*self.places(written), self.file.parent / re.split(r"[/\\]", written)[-1]]
        found.sort(key=lambda one: one.parent != Path(os.path.abspath(self.file)).parent)
        return next(filter(os.path.isfile, found), None)
