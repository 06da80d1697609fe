"""What to tell a user about a key that a job does not have. Only a key that means the same is offered."""

import re
from collections.abc import Sequence

from orchestrator.job.files import flatten
from orchestrator.job.other_trainers import DIFFERENT, SAME

_LONGEST_KEY = 80
# Under another section than their own, these may well mean something else.
_AMBIGUOUS = re.compile(
    "path|format|config|method|revision|weight|alpha|dropout|init|targets|text_encoder|merge|controls?|prompts|images?|"
    "every|enabled|write|to|shard|split|subset|encoders|prefetch|filter|caption|args|variants|version|actors|gpus|"
    "data|model|train|output"
)
# Under these, `lr` and `num_steps` are not the training's.
_OTHER_PARTS = re.compile(r"(val|eval|sampl|infer|text_enc|embedding|clip|t5|vae|cache|tracking).*|te_?\d?")
_OF_THE_WHOLE_RUN = ("", "train", "data", "model")  # a rate or a size under any other would be that section's own


def hint(parents: Sequence[str], name: str, value: object, keys: Sequence[str]) -> str:
    """`name` was given this value under the sections `parents`. `keys` are the job's, with its sections."""
    section, plain = ".".join(parents), _plain(name)
    siblings = {key.rpartition(".")[2]: key for key in keys if key.rpartition(".")[0] == section}
    inside = [f"{plain}.{_plain(key)}" for key in flatten(value)] if isinstance(value, dict) else []
    meant = [key for own, key in siblings.items() if own.replace("_", "") == plain.replace("_", "")]
    # An override such as network.linear=16 is an unknown section, whose key says more than its name.
    for path in () if meant else (*(inside if len(inside) == 1 else ()), plain):
        joined = f"{section}.{path}".replace(".", "_")
        for written in (f"{section}.{path}", joined, path, path.replace(".", "_"), path.rpartition(".")[2]):
            if written in SAME and _fits(SAME[written], f"{section}.{path}".split(".")[:-1]):
                return f"Did you mean {SAME[written]}?"
            if written in DIFFERENT:
                return DIFFERENT[written]
    meant = meant or [key for own, key in siblings.items() if _is_misspelling(plain, own)]
    if not meant and section in _OF_THE_WHOLE_RUN:
        moved = {key: key.rpartition(".")[2] for key in keys}
        meant = [key for key, own in moved.items() if not _AMBIGUOUS.fullmatch(own) and _is_misspelling(plain, own)]
        meant = [key for key in meant if moved[key] == plain] or meant
        meant = [key for key in meant if not key.startswith("validation.data.")] or meant
    return f"Did you mean {' or '.join(meant)}?" if meant else f"The keys here are {', '.join(siblings)}."


def _fits(key: str, sections: Sequence[str]) -> bool:
    """Whether our key can be meant by a name that stood under these sections."""
    if "validation" in sections:
        return key.startswith("validation")
    return not (key.startswith("train") and any(map(_OTHER_PARTS.fullmatch, sections)))


def shortened(key: str) -> str:
    return key if len(key) <= _LONGEST_KEY else f"{key[:_LONGEST_KEY]}..."


def _plain(name: str) -> str:
    """`--max-train-steps` and `maxTrainSteps` are `max_train_steps`."""
    return re.sub(r"[- ]|(?<=[a-z])(?=[A-Z])", "_", shortened(name).strip("- ")).lower()


def _is_misspelling(written: str, name: str) -> bool:
    """One slip, in one word. `min_aspect` is no slip for `max_aspect`, nor `height` for `weight`."""
    words, wanted = written.split("_"), name.split("_")
    if len(words) != len(wanted):
        return False
    starts_alike = len(name) > 7 or written[:1] == name[0] or sorted(written) == sorted(name)
    slips = [_within_a_slip(one, other) for one, other in zip(words, wanted, strict=True) if one != other]
    return starts_alike and slips in ([], [True])


def _within_a_slip(one: str, other: str) -> bool:
    """A letter added, left out or replaced, or two that changed places."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    return one[1:] in (other, other[1:]) or one == other[1:] or one[:2][::-1] + one[2:] == other
