"""A sample's references and its mask: their fields in a record, and what becomes of a sample that lacks one.

An item of `data.references` may give a sample several pictures. A format puts the first into the item's field of
`options.paired`, such as `reference_1`, and the others into `reference_1/1`, `reference_1/2` and so on. The reader then
numbers all of them in one run.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import TypeVar

from orchestrator import text
from orchestrator.errors import Unusable
from orchestrator.job import DataSet
from orchestrator.job.data import MASK
from orchestrator.registry import REFERENCES
from orchestrator.sources.base import Record

UNNUMBERED = -1
"""Stands for the number of `fox.png`, which comes before `fox_0.png`."""
WITHOUT_MASK = "samples without a mask, which are trained on whole (data.missing_masks)"
MASK_IS_GONE = "samples whose mask file is missing, which are trained on whole (data.missing_masks)"
UNMATCHED = "references and masks that match no sample"
AMBIGUOUS = "references and masks that are ambiguous, so that their samples are skipped (rename or remove them)"
DOUBTFUL = "references that are paired by their number, though their names could be those of pictures that are missing"
OF_EACH = (WITHOUT_MASK, MASK_IS_GONE, UNMATCHED, AMBIGUOUS, DOUBTFUL)
"""The remarks that records have for each sample or file, and not once for their shard."""
COUNTED = {WITHOUT_MASK: "without_mask", MASK_IS_GONE: "without_mask", UNMATCHED: "unpaired", AMBIGUOUS: "unpaired"}
"""The names under which a run adds them up."""

T = TypeVar("T")


def is_reference(field: str) -> bool:
    return field.partition("/")[0] in REFERENCES


def located(options: DataSet) -> dict[str, str]:
    """Those of `options.paired` that are references or the mask."""
    return {field: where for field, where in options.paired.items() if field == MASK or is_reference(field)}


def setting_of(field: str) -> str:
    return "data.references" if is_reference(field) else "data.mask" if field == MASK else f"data.{field}"


def noun_of(field: str) -> str:
    return "mask" if field == MASK else "reference"


def as_fields(field: str, pictures: Sequence[T]) -> dict[str, T]:
    return {f"{field}/{at}" if at else field: one for at, one in enumerate(pictures)}


def check_numbers(numbers: Collection[int], first: int) -> None:
    """Of a sample's references, where the data counts from `first`. A later one must not take the place of another."""
    own = sorted(set(numbers) - {UNNUMBERED})
    start = 1 if UNNUMBERED in numbers and 0 not in own else first
    if (gap := next((wanted for wanted, one in enumerate(own, start) if one != wanted), None)) is not None:
        reason = f"it lacks its reference number {gap}, and has number {own[gap - start]}"
        raise Unusable(reason, heading="one of its numbered references is missing")


def too_many(number: int) -> Unusable:
    limit = f"over the limit of {len(REFERENCES)}"
    return Unusable(f"it has {number:,} references, which is {limit}", heading=f"its references are {limit}")


def checked(record: Record, options: DataSet) -> Record:
    """With its references numbered from 0. Raises `Unusable` if it lacks a paired field that it must have."""
    references = []
    for field, where in options.paired.items():
        if is_reference(field):
            if field not in record.fields:
                raise Unusable(f"it has no reference in '{text.redact(where)}'")
            names = itertools.chain([field], (f"{field}/{at}" for at in itertools.count(1)))
            references += [record.fields[name] for name in itertools.takewhile(record.fields.__contains__, names)]
        elif field not in record.fields and field != MASK:
            raise Unusable(f"it has no {field} image")
        elif field not in record.fields and options.missing_masks == "skip":
            raise Unusable(f"it has no mask in '{text.redact(where)}'")
    if len(references) > len(REFERENCES):
        raise too_many(len(references))
    if not references:
        return record
    others = {name: ref for name, ref in record.fields.items() if not is_reference(name)}
    return record._replace(fields=others | dict(zip(REFERENCES, references, strict=False)))
