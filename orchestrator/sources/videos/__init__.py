"""Video files: what one holds, and the frames of a clip. Nothing imports PyAV until a video is opened."""

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"})
"""An animated GIF has a still's ending."""
_STILL_BRANDS = {b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1", b"crx "}
_FIRST_BOXES = {b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"}  # of QuickTime files without `ftyp`


def demuxer(head: bytes) -> str | None:
    """FFmpeg's name for the container of a file with these first 12 bytes, if it is one for videos."""
    if head[4:8] == b"ftyp":
        return None if head[8:12] in _STILL_BRANDS else "mov"
    if head[4:8] in _FIRST_BOXES and (head[:1] == b"\0" or head[4:8] == b"mdat"):
        return "mov"
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return "matroska"
    return "avi" if head[:4] == b"RIFF" and head[8:12] == b"AVI " else None


def looks_like_video(head: bytes) -> bool:
    """By a file's first 12 bytes. A GIF counts as a still until it is indexed."""
    return demuxer(head) is not None


def animation_demuxer(head: bytes) -> str | None:
    """For the kinds of image that are videos when they have several frames."""
    return "gif" if head[:4] == b"GIF8" else "apng" if head[:4] == b"\x89PNG" else None
