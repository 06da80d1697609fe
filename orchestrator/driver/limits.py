"""Limits on what several settings make together. Those on a single value are in the schema."""

import json
import re
import reprlib
import subprocess
import sys
from collections.abc import Iterator, Sequence

from orchestrator.errors import JobError
from orchestrator.job import Data, Job
from orchestrator.job.schema import MAX_GRID_IMAGES
from orchestrator.sources.listing import Listing

MAX_REPEATS = 100_000
MAX_REPEATED_SHARDS = 5_000_000
MAX_WINDOW_DRAWS = 50_000_000
MAX_GRID_PIXELS = 2_000_000_000
MAX_MICRO_BATCH_PIXELS = 4_000_000_000
MAX_PATTERN_SECONDS = 1
_EPOCHS = "To train for longer, raise train.epochs or train.steps."
_LAYERS = (
    "down_blocks.2.attentions.1.transformer_blocks.9.attn1.to_out.0",
    "up_blocks.0.attentions.2.transformer_blocks.9.attn2.to_q",
    "mid_block.attentions.0.transformer_blocks.9.ff.net.0.proj",
    "up_blocks.1.resnets.2.time_emb_proj",
    "single_transformer_blocks.37.attn.to_qkv_mlp_proj",
    "transformer_blocks.18.ff_context.net.0.proj",
    "context_refiner.1.feed_forward.w1",
)
# A match cannot be interrupted in a thread, so it is tried in a process that its own CPU time ends.
_TRY_PATTERNS = f"""
import json, re, signal, sys
patterns = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_VIRTUAL, {MAX_PATTERN_SECONDS})
for number, pattern in enumerate(patterns):
    print(number, flush=True)
    for name in {_LAYERS}:
        re.fullmatch(rf"(.*\\.)?(?:{{pattern}})", name)
"""


def exceeded(job: Job) -> Iterator[str]:
    """For a resolved job."""
    validation, sides = job.validation, job.data.resolutions
    images = max(1, len(validation.prompts)) * int(validation.images)
    width, height = validation.largest_sides(sides[0])
    if images > MAX_GRID_IMAGES or images * width * height > MAX_GRID_PIXELS:
        yield (
            f"A sample grid of {images:,} images at {max(width, height)} px is over the limit of {MAX_GRID_IMAGES:,} "
            f"images or {MAX_GRID_PIXELS:,} pixels. Lower validation.images, or give fewer validation.prompts."
        )
    frames = max(job.data.frame_counts, default=1)
    if job.train.micro * frames * max(sides) ** 2 > MAX_MICRO_BATCH_PIXELS:
        what, other = (f"clips of {frames} frames", " or data.frames") if frames > 1 else ("images", "")
        yield (
            f"A micro-batch of {job.train.micro:,} {what} at {max(sides)} px is over the limit of "
            f"{MAX_MICRO_BATCH_PIXELS:,} pixels. Lower train.micro_batch_size{other}."
        )
    for key in ("targets", "rank_pattern", "alpha_pattern"):
        if (patterns := getattr(job.model.lora, key)) != "auto":
            yield from _unusable_patterns(key, list(patterns))


def check_repeats(data: Data, listing: Listing) -> None:
    """Each epoch orders every repeat of every shard, and a window's draws are all in memory."""
    if (most := max(shard.repeats for shard in listing.shards)) > MAX_REPEATS:
        raise JobError(
            f"A sample would be drawn {most:,} times an epoch, which is over the limit of {MAX_REPEATS:,}. "
            f"Lower data.repeats, which multiplies those of a folder's name. {_EPOCHS}"
        )
    if (repeated := sum(shard.repeats - 1 for shard in listing.shards)) > MAX_REPEATED_SHARDS:
        raise JobError(
            f"An epoch would repeat the data's shards {repeated:,} times in all, which is over the limit of "
            f"{MAX_REPEATED_SHARDS:,}. Lower data.repeats. {_EPOCHS}"
        )
    if min(data.window_samples, sum(shard.samples * shard.repeats for shard in listing.shards)) > MAX_WINDOW_DRAWS:
        raise JobError(f"A window would be over the limit of {MAX_WINDOW_DRAWS:,} draws. Lower data.window_samples.")


def _unusable_patterns(key: str, targets: Sequence[str]) -> Iterator[str]:
    if not (patterns := [one for one in targets if not re.fullmatch(r"[\w.-]*", one)]):
        return
    command = [sys.executable, "-I", "-S", "-c", _TRY_PATTERNS]
    tried = subprocess.run(command, input=json.dumps(patterns), capture_output=True, text=True, check=False)
    if tried.returncode:
        pattern = reprlib.repr(patterns[int(tried.stdout.split()[-1])])
        slow = f"takes over the limit of {MAX_PATTERN_SECONDS} s to match a few layers' names. Simplify it."
        yield f"model.lora.{key}: {pattern} {slow if tried.returncode < 0 else 'is no valid pattern. Correct it.'}"
