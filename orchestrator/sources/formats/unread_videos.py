"""What a listing says of the videos that it does not read."""

ADVICE = "to train on videos, use a video model or set data.frames"
PASSED_OVER = f"ignored videos ({ADVICE})"
ONLY_VIDEOS = f"it seems to be a data set of videos ({ADVICE})"
"""As a remark or in an error. `inspect` looks for it."""
OTHER_CONTAINERS = "ignored videos in a container that is not read (convert them to MP4, MOV, MKV or WebM)"
OTHER_SUFFIXES = frozenset({".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".m2ts", ".ogv", ".vob", ".mxf"})
