"""A sample's captions as the job wants them: with a prefix, a trigger word, and a few forms of their tags."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.job import DataSet
from orchestrator.job.values import MAX_CAPTION_CHARACTERS
from orchestrator.sources.base import Sample

MAX_CAPTION_BYTES = 4 * MAX_CAPTION_CHARACTERS + 4
_PLACEHOLDER = "[trigger]"


def variants(written: Sequence[str], options: DataSet) -> tuple[str, ...]:
    """Every caption that a draw may pick. They do not depend on the seed, so all runs share their cache entries."""
    if not written and options.default_caption is not None:
        written = [options.default_caption]
    if not written and (options.caption_prefix or options.trigger_word):
        written = [""]
    prefix = options.caption_prefix
    prefix += " " if prefix and not prefix[-1].isspace() else ""
    return tuple(
        _add_trigger((prefix + _form(caption, options, number)).strip(), options.trigger_word)
        for caption in written
        for number in range(options.caption_forms)
    )


def _form(caption: str, options: DataSet, number: int) -> str:
    """Form 0 has the written order."""
    if not (number or options.tag_dropout):
        return caption

    def drawn(*key: str) -> int:
        return int.from_bytes(hashlib.blake2b(ascii((caption, number, *key)).encode(), digest_size=8).digest())

    tags, shuffles = [tag.strip() for tag in caption.split(",") if tag.strip()], options.shuffle_tags and number
    kept, free = tags[: options.keep_tags], tags[options.keep_tags :]
    left = (
        [tag for tag in free if drawn(tag, "dropout") >= options.tag_dropout * 2**64] if options.tag_dropout else free
    )
    if left == free and (len(left) < 2 or not shuffles):
        return caption
    return ", ".join(kept + (sorted(left, key=drawn) if shuffles else left))


def _add_trigger(caption: str, word: str | None) -> str:
    if not word:
        return caption
    caption = caption.replace(_PLACEHOLDER, word)
    if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", caption):
        return caption
    return f"{word}, {caption}" if caption else word


def recoded_files(samples: Iterable[Sample]) -> dict[str, str]:
    """The files that were not UTF-8, each with a caption as it was read."""
    return {one.recoded: "".join(one.captions[:1])[:200] for one in samples if one.recoded}


def recoded_warning(files: Mapping[str, str]) -> str:
    name, caption = next(iter(files.items()))
    example = f"{name} was read as '{caption}'"
    return f"Caption files that are not UTF-8: {len(files):,}. {example}; if that is wrong, set data.encoding."
