"""How large a video may be. Its header tells, so one that is too large is refused before it takes any memory."""

from orchestrator.errors import JobError, Unusable

MAX_SECONDS = 6 * 3600
MAX_FILE_BYTES = 200 << 30
MAX_FRAME_PIXELS = 36_000_000
"""8K fits."""
MAX_CLIP_BYTES = 2 * 10**9
"""Of one clip's pixels, at its bucket's size."""
MAX_DECODED_PIXELS = 5 * 10**10
"""Of all the frames that are decoded for one clip, from the keyframe before it."""
MAX_DECODED_FRAMES = 200_000
MAX_PACKETS = 20_000_000
"""Of all of a file's streams. It ends the reading of a file whose time stands still."""


def check_file(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unusable(f"the video is over the limit of {MAX_FILE_BYTES >> 30} GB")


def check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise Unusable(f"the video is over the limit of {MAX_SECONDS / 3600:g} hours")


def check_frame(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        heading = f"the video's frames are over the limit of {MAX_FRAME_PIXELS / 10**6:g} megapixels"
        raise Unusable(f"{heading} ({width} x {height})", heading=heading)


def check_work(frames: float, pixels_each: int) -> None:
    if frames > (most := min(MAX_DECODED_FRAMES, MAX_DECODED_PIXELS // max(1, pixels_each))):
        heading = "one clip of it needs too many frames decoded"
        reason = f"{heading} (the limit at its size is {most:,}). Scale it down, or encode it with more keyframes"
        raise Unusable(reason, heading=heading)


def check_clip(size: tuple[int, int], frames: int) -> None:
    """The job's settings are at fault, and every clip of the bucket would be skipped."""
    if (needed := 3 * size[0] * size[1] * frames) > MAX_CLIP_BYTES:
        raise JobError(
            f"A clip of {frames} frames at {size[0]} x {size[1]} takes {needed / 10**9:.1f} GB, which is over the "
            f"limit of {MAX_CLIP_BYTES / 10**9:g} GB. Lower data.frames or data.resolution."
        )
