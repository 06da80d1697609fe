"""A sample's captions as the job wants them: with a prefix, a trigger word, and a few orders of their tags."""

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
    orders = range(options.shuffle_variants if options.shuffle_tags else 1)
    return tuple(
        _add_trigger((prefix + _shuffle(caption, options.keep_tags, order)).strip(), options.trigger_word)
        for caption in written
        for order in orders
    )


def _shuffle(caption: str, keep: int, order: int) -> str:
    """Order 0 is the caption as written."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()] if order else []
    if len(tags) - keep < 2:
        return caption

    def rank(tag: str) -> bytes:
        return hashlib.blake2b(ascii((caption, order, tag)).encode(), digest_size=8).digest()

    return ", ".join(tags[:keep] + sorted(tags[keep:], key=rank))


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
