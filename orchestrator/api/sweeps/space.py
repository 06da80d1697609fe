"""The values that a sweep varies, and the job of each trial."""

import itertools
import json
import math
import os
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import Job, files
from orchestrator.job.code import Code
from orchestrator.seeding import seed_for
from orchestrator.text import redact

MAX_TRIALS = 1000
_RANGE = re.compile(r"\s*(uniform|loguniform|randint)\s*\((.*)\)\s*", re.DOTALL)
_TOKEN = re.compile(r"""(?:^|(?<=[,\[{:]))\s*(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
_OF_THE_SWEEP = ("output", "cache")
Vary = Mapping[str, Any] | Sequence[str]


class Value(NamedTuple):
    text: str
    """As an override would have it."""
    value: object
    digest: str = ""
    """Of the functions and objects in it."""


class Candidate(NamedTuple):
    overrides: list[str]
    job: Job
    code: dict[str, str]
    """What tells apart functions of one name, by the varied key: the path as it was given, or a digest."""


def candidates(job: Job, vary: Vary, draws: int | None) -> list[Candidate]:
    """The whole grid, or that many draws. The job's seed decides them, and a higher number begins with the same."""
    space = _space(vary)
    ranges = [key for key, one in space.items() if not isinstance(one, list)]
    if draws is not None and not 0 < draws <= MAX_TRIALS:
        raise JobError(f"A sweep takes between 1 and {MAX_TRIALS:,} draws, not {draws}.")
    if ranges and draws is None:
        raise JobError(f"{ranges[0]} is a range, which has no grid. Give the number of trials, such as --draws 8.")
    size = math.prod(len(one) for one in space.values() if isinstance(one, list))
    if draws is None and size > MAX_TRIALS:
        raise JobError(f"The grid has {size:,} trials, and the most is {MAX_TRIALS:,}. Try some of them with --draws.")
    if draws is None:
        chosen: Iterable[Sequence[Value]] = itertools.product(*space.values())
    else:
        chosen = itertools.islice(_drawn(space, job.train.seed), draws if ranges else min(draws, size))
    return [_candidate(job, dict(zip(space, values, strict=True))) for values in chosen]


def _candidate(job: Job, values: Mapping[str, Value]) -> Candidate:
    overrides = [redact(f"{key}={one.text}") for key, one in values.items()]
    code = {key: redact(one.digest or one.text) for key, one in values.items() if one.digest or ".py:" in one.text}
    try:
        return Candidate(overrides, job.replace({key: one.value for key, one in values.items()}), code)
    except JobError as error:
        raise JobError(f"With {' '.join(overrides)}: {error}") from None


def _drawn(space: Mapping[str, Any], seed: int) -> Iterator[Sequence[Value]]:
    """None twice. It ends once a narrow range seems to have no more."""
    seen = set[tuple[str, ...]]()
    for number in range(100 * MAX_TRIALS):
        values = [_draw(one, seed_for(seed, "sweep", key, number)) for key, one in space.items()]
        if (texts := tuple(one.text for one in values)) not in seen:
            seen.add(texts)
            yield values


def _draw(options: Any, seed: int) -> Value:
    if isinstance(options, list):
        return random.Random(seed).choice(options)
    drawn = options.sample(random_state=seed % 2**32)
    drawn = drawn.item() if hasattr(drawn, "item") else drawn
    if isinstance(drawn, float):  # as few digits as tell the range's values apart
        spread = (options.upper - options.lower) / max(abs(options.upper), abs(options.lower))
        digits = 3 - math.floor(math.log10(2 * spread)) if 0 < spread < 0.5 else 3
        drawn = min(max(float(f"{drawn:.{digits}g}"), options.lower), options.upper)
    return _given(drawn)


def _space(vary: Vary) -> dict[str, Any]:
    """For each key a list of values, or one of Ray Tune's distributions."""
    pairs = vary.items() if isinstance(vary, Mapping) else map(_pair, [vary] if isinstance(vary, str) else vary)
    space: dict[str, Any] = {}
    for key, given in pairs:
        if key in space:
            raise JobError(f"{key} is varied twice. Give all its values at once, as {key}=A,B.")
        if key.partition(".")[0] in _OF_THE_SWEEP:
            raise JobError(f"{key} cannot be varied, since all trials share it. Set it once for the sweep.")
        space[key] = _written(key, given) if isinstance(given, str) else _from_python(key, given)
    if not space:
        raise JobError("A sweep needs something to vary, such as --vary train.learning_rate=1e-4,3e-4.")
    return space


def _pair(written: str) -> tuple[str, str]:
    key, equals, values = written.partition("=")
    if not (equals and key.strip()):
        raise JobError(f"'{written}' has no values. Write KEY=A,B, such as train.learning_rate=1e-4,3e-4.")
    return key.strip(), values


def _written(key: str, written: str) -> Any:
    if match := _RANGE.fullmatch(written):
        return _range(key, match[1], match[2])
    texts, depth = [""], 0
    for token in _TOKEN.findall(written):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            texts.append("")
        else:
            texts[-1] += token
    if not all(map(str.strip, texts)):
        raise JobError(f"{key}={written} has an empty value. Remove the comma, or write null to leave {key} unset.")
    return [Value(text.strip(), files.value_of(text.strip(), key)) for text in texts]


def _range(key: str, kind: str, bounds: str) -> Any:
    from ray import tune

    try:
        low, high = map(int if kind == "randint" else float, bounds.split(","))
        if (0 if kind == "loguniform" else -(2**62)) < low < high < 2**62:
            return getattr(tune, kind)(low, high)
    except ValueError:
        pass
    example = {"uniform": "0, 0.2", "loguniform": "1e-5, 1e-3", "randint": "4, 65"}[kind]
    raise JobError(f"{key}={kind}({bounds}) is no range. Give its lower and its upper end, as {kind}({example}).")


def _from_python(key: str, given: Any) -> Any:
    if isinstance(given, Mapping) and given.keys() == {"grid_search"}:
        given = given["grid_search"]
    given = getattr(given, "categories", given)  # of tune.choice
    if all(hasattr(given, name) for name in ("sample", "lower", "upper")):
        return given
    given = given.tolist() if hasattr(given, "tolist") else given  # of numpy or torch
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping)
    if not (values := list(itertools.islice(given, 100 * MAX_TRIALS)) if is_list else []):
        raise JobError(f"{key} needs a list of values, or a range such as ray.tune.loguniform(1e-5, 1e-3).")
    found = [_given(one.item() if hasattr(one, "item") else one) for one in values]
    texts = Counter(one.text for one in found)
    return [
        one._replace(text=f"{one.text}#{number}") if one.digest and texts[one.text] > 1 else one
        for number, one in enumerate(found, start=1)
    ]


def _given(value: object) -> Value:
    digests = []

    def name(one: object) -> str:
        if isinstance(one, os.PathLike):
            return str(one)
        digests.append(Code.of(one).digest[:16])
        return getattr(one, "__name__", type(one).__name__)

    if value is None or isinstance(value, bool | int | float | list | tuple | dict):
        text = json.dumps(value, default=name, ensure_ascii=False)
    else:
        text = value if isinstance(value, str) else name(value)
    return Value(text, value, "".join(digests))
