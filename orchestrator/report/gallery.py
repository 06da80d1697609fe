"""The pictures and videos of one run or several, by subject and step, within the bytes that a page may spend."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from orchestrator.errors import missing_extra
from orchestrator.models import mp4
from orchestrator.report import thumbnails
from orchestrator.report.samples import Samples, Source, Subject, thinned
from orchestrator.report.thumbnails import Thumbnail
from orchestrator.runfolder.pictures import Picture
from orchestrator.storage import Location
from orchestrator.text import count

PAGE_BYTES = 15_000_000
"""Base64 makes them 20 MB, which leaves 5 MB for the charts and the text."""
_MOST_PICTURES = 2048
"""Each then has about 256 pixels a side."""
_USUAL_PICTURES, _ENOUGH_STEPS = 512, 60
"""Each then has about 512. They are made smaller than that only to show so many steps."""
_PICTURES_A_VIDEO = 8
"""With videos, each of those three numbers is divided by this."""
_MOST_SUBJECTS = 128
_LEAST_STEPS = 4


@dataclass
class Row:
    settings: Picture | None
    """None for a whole grid."""
    runs: dict[int, dict[int, Thumbnail | None]]
    """For the number of each run that drew it, the picture of each step. None is missing or damaged."""
    references: list[Thumbnail | None]


@dataclass
class Gallery:
    steps: list[int]
    rows: list[Row]
    notes: list[str]
    """What was made smaller or left out."""
    has_videos: bool = False


def gallery(
    runs: Mapping[int, Samples],
    earlier: Location | None = None,
    *,
    wanted: Collection[int] = (),
    steps_to_come: int = 0,
    only_last: bool = False,
    budget: int | None = None,
) -> Gallery:
    """`earlier` is the page that this one replaces. Room is left for `steps_to_come`, so that sizes seldom change."""
    drawn = _by_subject(runs)
    every = sorted({step for samples in runs.values() for step in samples.by_step})
    subjects, cells = list[Subject](), 0
    has_videos = any(one.settings and one.settings.fps for one in drawn)
    weight = _PICTURES_A_VIDEO if has_videos else 1
    for subject in list(drawn)[:_MOST_SUBJECTS]:
        if subjects and (cells + len(drawn[subject])) * min(len(every), _LEAST_STEPS) > _MOST_PICTURES // weight:
            break
        subjects.append(subject)
        cells += len(drawn[subject])
    spare = cells if len(runs) == 1 and not only_last else 0  # a report shows its first step twice
    fitting, usual = ((pictures // weight - spare) // max(1, cells) for pictures in (_MOST_PICTURES, _USUAL_PICTURES))
    most = min(fitting, max(usual, _ENOUGH_STEPS // weight))
    steps = every[-1:] if only_last else thinned(every, most, wanted)
    chosen = {subject: {run: _at(steps, own) for run, own in drawn[subject].items()} for subject in subjects}
    sources = [source for row in chosen.values() for own in row.values() for source in own.values()]
    references = {subject: _references(subject, [runs[run] for run in drawn[subject]]) for subject in subjects}

    expected = max(1, len(sources), spare and spare + cells * min(most, len(every) + steps_to_come))
    expected += sum(map(len, references.values()))
    sources += [source for own in references.values() for source in own]
    allowed = (budget or PAGE_BYTES) >> (expected - 1).bit_length()
    made = thumbnails.made(sources, allowed, thumbnails.in_page(earlier) if sources else {})

    notes = []
    if smaller := [max(one.width, one.height) for one in made.values() if one.is_smaller]:
        kind = "Videos" if has_videos else "Pictures"
        notes.append(f"{kind} were made smaller, to at most {max(smaller):,} px, to keep this page small.")
    if not only_last and len(steps) < (total := len({step for samples in runs.values() for step in samples.steps})):
        notes.append(f"{len(steps):,} of the {total:,} steps with pictures are shown.")
    if len(subjects) < len(drawn):
        notes.append(f"Only the first {len(subjects):,} of {len(drawn):,} prompts and seeds are shown.")
    if notes:
        notes.append(f"samples/ in {'the' if len(runs) == 1 else 'each'} run's folder has them all, at full size.")
    if lost := [source.file for source in sources if source not in made]:
        notes.append(f"Missing or damaged: {count(len(lost), 'picture')}, such as {lost[0]}.")
    if unplayed := [one.video.source.file for one in sources if one.video and one in made and not made[one].video]:
        cause = f"Missing, damaged or too long for this page: {count(len(unplayed), 'video')}, such as {unplayed[0]}"
        cause = cause if mp4.is_available() else missing_extra("Playing the videos here", "video")
        notes.append(f"{cause}. The middle frame stands for each.")
    if damaged := sorted({step for samples in runs.values() for step in samples.damaged}):
        notes.append(f"Left out {count(len(damaged), 'step')} whose pictures.json is damaged, such as {damaged[0]:,}.")
    rows = [
        Row(
            subject.settings,
            {run: {step: made.get(one) for step, one in own.items()} for run, own in row.items()},
            [made.get(one) for one in references[subject]],
        )
        for subject, row in chosen.items()
    ]
    return Gallery(steps, rows, notes, has_videos)


def _by_subject(runs: Mapping[int, Samples]) -> dict[Subject, dict[int, dict[int, Source]]]:
    """The latest step's come first, and those with one prompt stay together."""
    drawn: dict[Subject, dict[int, dict[int, Source]]] = {}
    for run, samples in runs.items():
        for step in sorted(samples.by_step, reverse=True):
            for subject, source in samples.by_step[step].items():
                drawn.setdefault(subject, {}).setdefault(run, {})[step] = source
    places: dict[str | None, int] = {}
    order = {one: places.setdefault(one.settings.prompt if one.settings else None, len(places)) for one in drawn}
    return {subject: drawn[subject] for subject in sorted(drawn, key=order.__getitem__)}


def _references(subject: Subject, runs: list[Samples]) -> list[Source]:
    """Each from the first run that still has it."""
    copies = zip(*(run.references(subject) for run in runs), strict=True)
    return [min(own, key=lambda source: source.version is None) for own in copies]


def _at(steps: list[int], own: dict[int, Source]) -> dict[int, Source]:
    """For each step, the latest that is not after it: runs need not validate at the same steps, or end together."""
    has = sorted(own)
    return {has[at - 1]: own[has[at - 1]] for step in steps if (at := bisect_right(has, step))}
