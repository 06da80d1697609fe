"""Whether a run trained on the data that it listed: the limit on skipped samples, and the warnings at its end."""

from collections import Counter
from collections.abc import Iterator

from orchestrator.sources.base import SKIPS_ALWAYS_ALLOWED
from orchestrator.text import count

_NOTABLE_SHARE = 0.1


def lost_share(counts: Counter[str]) -> float:
    """Of the draws so far. A sample is lost when its window is indexed, or later when it is decoded."""
    readable = counts["samples"] / (counts["samples"] + counts["unreadable"]) if counts["unreadable"] else 1
    return 1 - max(0.0, 1 - counts["unindexed"] / max(1, counts["indexed"])) * readable


def is_over_limit(counts: Counter[str], limit: float) -> bool:
    draws = counts["unindexed"] + counts["unreadable"]
    return min(draws, counts.get("skipped", draws)) > SKIPS_ALWAYS_ALLOWED and lost_share(counts) > limit


def count_warnings(counts: Counter[str], caption_tokens: object) -> Iterator[str]:
    if skipped := counts["skipped"]:
        shards = f", counting those of {count(lost, 'damaged shard')}" if (lost := counts["lost_shards"]) else ""
        mended = " Any that were mended when the run stopped for them were trained on." if counts["retries"] else ""
        yield (
            f"Skipped {count(skipped, 'sample')} that could not be used{shards}. skipped.jsonl has the reasons.{mended}"
        )
    if whole := counts["without_mask"]:
        yield (
            f"Found {count(whole, 'sample')} without a mask, trained on whole. "
            "With data.missing_masks=skip, 'orchestrator inspect --list' names them all."
        )
    if unpaired := counts["unpaired"]:
        yield f"Left out {count(unpaired, 'file')} of references or masks, unmatched or ambiguous."
    if empty := counts["empty_steps"]:
        yield f"{count(empty, 'step')} had no usable sample, and trained nothing."
    if (share := counts["refused_rows"] / max(1, counts["refused_rows"] + counts["samples"])) > _NOTABLE_SHARE:
        yield (
            f"Batches were {share:.0%} smaller than train.batch_size, as filters refused samples during the run. "
            "A new run on the same cache leaves those out, and has full batches."
        )
    if truncated := counts["truncated"]:
        yield f"Cut {count(truncated, 'caption')} of the first epoch at {caption_tokens} tokens."
    if recoded := counts["not_utf8"]:
        yield (
            f"The captions of {count(recoded, 'file')} were not UTF-8. If not_utf8.jsonl shows them misread, "
            "set data.encoding."
        )
