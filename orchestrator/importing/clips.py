"""Other trainers' settings for video, which only Wan's configs have."""

from collections.abc import Sequence

from orchestrator.importing.config import Setting
from orchestrator.importing.draft import Draft
from orchestrator.importing.notes import Kind

_MULTIPLE = 4


def frames_of(draft: Draft, settings: list[Setting], frames: int) -> int:
    """Wan's VAE drops the rest in the other trainers too."""
    if (kept := (frames - 1) // _MULTIPLE * _MULTIPLE + 1) != frames:
        draft.note(Kind.CONVERTED, settings, f"Rounded down to one frame more than a multiple of {_MULTIPLE}.")
    return kept


def task(draft: Draft, settings: list[Setting], from_first_frame: Sequence[bool]) -> None:
    """Of the 5B, which has both, from whether each data set with videos trains image-to-video."""
    if any(from_first_frame):
        draft["model.task"] = "image_to_video"
        if not all(from_first_frame):
            draft.note(Kind.MAJOR, settings, "model.task is one for all data sets, so all train image-to-video.")
