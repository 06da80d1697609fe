"""Which of a folder's or a tar's files are whose references or mask, going by their names.

A file that could be either of two samples', and a sample that either of two files could be meant for, is ambiguous.
Such a sample is skipped, since a wrong pair would train the model wrongly without a sign.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from orchestrator.errors import Unusable
from orchestrator.job import DataSet
from orchestrator.job.data import MASK
from orchestrator.sources import pairs
from orchestrator.sources.formats import companions
from orchestrator.sources.formats.paths import grouped, is_image, loosely, stem_of, suffix_of
from orchestrator.sources.images import decoding
from orchestrator.sources.pairs import AMBIGUOUS, DOUBTFUL, UNNUMBERED

SKIPPED = "skipped"
"""In a spec, in place of the fields: the reason, and its heading."""
_SEPARATORS = "._- "
_NUMBERED = re.compile(r"(.+)_(\d{1,9})", re.ASCII | re.DOTALL)
_ENDINGS = "|".join(map(re.escape, sorted(decoding.SUFFIXES)))

Place = tuple[str, str]
"""The folder that holds a folder of references or masks, and a folder inside that."""


class _File(NamedTuple):
    path: str
    stem: str
    """The name of its picture, if it is named after one."""
    number: int | None = None
    """None where the stem may end in it."""


@dataclass
class Matches:
    """Of one item of `data.references`, or of `data.mask`."""

    files: dict[str, list[str]] = field(default_factory=dict)
    """By sample, in their order."""
    faults: dict[str, Unusable] = field(default_factory=dict)
    """By sample."""
    lost: dict[str, Unusable] = field(default_factory=dict)
    """By sample, where a column names a file that is missing."""
    remarks: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The files that the user must hear of."""

    def refuse(self, samples: Iterable[str], files: Collection[str], noun: str, why: str) -> None:
        self.remarks[AMBIGUOUS].update(files)
        for sample in samples:
            self.faults[sample] = Unusable(f"its {noun} is ambiguous: {why}", heading=f"its {noun} is ambiguous")


def remarks_of(matches: Iterable[Matches]) -> list[tuple[str, str]]:
    """Each remark with each of its files. All of them are serious."""
    return sorted({(remark, path) for one in matches for remark, paths in one.remarks.items() for path in paths})


def files_of(sample: str, matches: Mapping[str, Matches], options: DataSet) -> dict[str, str]:
    """By field. Raises `Unusable` for a sample that cannot be paired; one that merely has no file lacks the field."""
    files: dict[str, str] = {}
    for paired, found in matches.items():
        if sample in found.faults:
            raise found.faults[sample]
        if sample in found.lost and (paired != MASK or options.missing_masks == "skip"):
            raise found.lost[sample]
        files |= pairs.as_fields(paired, found.files.get(sample, ()))
    return files


def spec_of(
    sample: str, matches: Mapping[str, Matches], stored: Mapping[str, object], options: DataSet
) -> dict[str, object]:
    """For `by_position`. `stored` has what a spec holds of each file."""
    try:
        return {name: stored[path] for name, path in files_of(sample, matches, options).items()}
    except Unusable as error:
        return {SKIPPED: [str(error), error.heading]}


class Candidates:
    """The files that a setting points at. None of them is a sample. It is false if there are none."""

    def __init__(self, files: Mapping[Place, list[_File]], is_beside: bool = False, label: str = "") -> None:
        """`label` is a folder's name, which its files may repeat, as in `masks/fox_mask.png`."""
        self._files, self.is_beside = files, is_beside
        self._label = re.compile(rf"[._\- ]{re.escape(label.removesuffix('s'))}s?(?=(_\d+)?$)", re.IGNORECASE)
        self.paths = {file.path for own in files.values() for file in own}

    def __bool__(self) -> bool:
        return bool(self.paths)

    @staticmethod
    def in_folder(paths: Mapping[str, str], name: str) -> "Candidates":
        """One folder for all the samples. `paths` has each file's path below it."""
        files = defaultdict[Place, list[_File]](list)
        for path, below in paths.items():
            folder, _, own = below.rpartition("/")
            files["", folder].append(_File(path, stem_of(own)))
        return Candidates(files, label=name)

    @staticmethod
    def in_folders(paths: Iterable[str], name: str) -> "Candidates":
        """Every folder of that name, each for the samples in and below the folder that holds it."""
        files, name = defaultdict[Place, list[_File]](list), name.removeprefix("./").strip("/")
        for path in paths:
            above, found, below = f"/{path}".partition(f"/{name}/")
            if found and is_image(path):
                folder, _, own = below.rpartition("/")
                files[above[1:], folder].append(_File(path, stem_of(own)))
        return Candidates(files, label=name.rpartition("/")[2])

    @staticmethod
    def with_suffix(paths: Iterable[str], suffix: str, numbered: bool) -> "Candidates":
        """A suffix that starts with a letter follows a dot, or if no name has that, another separator."""
        pattern, kinds = suffix_pattern(suffix, numbered), defaultdict[str, dict[Place, list[_File]]](dict)
        for path in paths:
            folder, _, name = path.rpartition("/")
            if (match := pattern.search(name)) and match.start():
                file = _File(path, name[: match.start()], int(match.groupdict().get("number") or UNNUMBERED))
                kinds[match[0][0]].setdefault(("", folder), []).append(file)
        return Candidates(next((kinds[one] for one in _SEPARATORS if one in kinds), {}), is_beside=True)

    def match(self, stems: Mapping[str, str], paired: str) -> Matches:
        """`stems` has each sample's path without its ending. `paired` is the field."""
        matches, samples = Matches(), defaultdict[Place, dict[str, int]](dict)
        for folder, paths in grouped(stems, lambda path: stems[path].rpartition("/")[0]).items():
            place, distance = next((one for one in self._places(folder) if one[0] in self._files), (None, 0))
            if place:
                samples[place] |= dict.fromkeys(paths, distance)
        slots: dict[str, dict[int, list[str]]] = {}
        for place, distances in samples.items():
            slots |= self._slots(self._files[place], _owners(distances, stems, self.is_beside), paired, matches)
        numbers, noun = {number for own in slots.values() for number in own}, pairs.noun_of(paired)
        for sample, own in slots.items():
            if twice := next((files for files in own.values() if len(files) > 1), None):
                matches.refuse([sample], twice, noun, f"it could be {' or '.join(sorted(twice)[:3])}")
            elif sample not in matches.faults:
                try:
                    pairs.check_numbers(own, first=0 if 0 in numbers else 1)
                except Unusable as error:
                    matches.faults[sample] = error
                    continue
                matches.files[sample] = [own[number][0] for number in sorted(own)]
                if not self.is_beside and UNNUMBERED in numbers and 0 not in own:
                    matches.remarks[DOUBTFUL].update(own[number][0] for number in own if number != UNNUMBERED)
        taken = {path for own in slots.values() for files in own.values() for path in files}
        matches.remarks[pairs.UNMATCHED] = self.paths - taken - matches.remarks[AMBIGUOUS]
        return matches

    def _places(self, folder: str) -> Iterator[tuple[Place, int]]:
        """Where the files of a folder's samples may lie, the best first, with the folders that this leaves out."""
        if self.is_beside:
            yield ("", folder), 0
            return
        names = folder.split("/") if folder else []
        for depth in range(len(names), -1, -1):
            for start in range(depth, len(names) + 1):  # after/cats/a.png pairs with before/cats/a.png
                yield ("/".join(names[:depth]), "/".join(names[start:])), start - depth

    def _slots(
        self, files: Collection[_File], owners: Callable[[str], list[str]], paired: str, matches: Matches
    ) -> dict[str, dict[int, list[str]]]:
        """For each sample, its files by number."""
        slots = defaultdict[str, dict[int, list[str]]](dict)
        names, noun = {_name(file.path) for file in files}, pairs.noun_of(paired)
        contested = defaultdict[str, dict[str, str]](dict)  # fox_1.png, where both fox and fox_1 are samples
        for path, stem, number in files:
            if number is None and not owners(stem):
                stem = self._label.sub("", stem)
            found, split = owners(stem), number is None and pairs.is_reference(paired) and _NUMBERED.fullmatch(stem)
            if split and (parents := owners(split[1])):
                for parent in parents if found else ():
                    contested[parent][path] = found[0]
                found, number = (found, None) if found else (parents, int(split[2]))
            own_names = {_name(one) for one in found}
            if len(own_names) == len(found) and own_names <= names:  # a.jpg and a.png each have their namesake
                found = [one for one in found if _name(one) == _name(path)] or found
            if len(found) > 1:
                matches.refuse(found, [path], noun, f"{path} could belong to {' or '.join(sorted(found)[:3])}")
            elif found:
                slots[found[0]].setdefault(UNNUMBERED if number is None else number, []).append(path)
        for parent, others in contested.items():
            own = slots.get(parent, {})
            is_numbered = [one for one in others.values() if slots.get(one, {}).keys() - {UNNUMBERED}]
            if is_numbered or (own and UNNUMBERED not in own):
                path, other = min(others.items())
                matches.refuse([parent, *others.values()], others, noun, f"{path} could belong to {parent} or {other}")
            elif own:  # the numbers are part of the pictures' names
                slots[parent] = {UNNUMBERED: own[UNNUMBERED]}
        return slots


def claimed(candidates: Mapping[str, Candidates], columns: Collection[str]) -> set[str]:
    """The files that a folder or a suffix makes references or masks, but for the fields that are in `columns`."""
    return set[str]().union(*(one.paths for paired, one in candidates.items() if paired not in columns))


def by_name(paths: Collection[str], located: Mapping[str, str]) -> dict[str, Candidates]:
    """For each field, the folders or else the suffix that it names. Of `_ref` and `_ref_2`, the longer goes first."""
    found, taken = {}, set[str]()
    for paired, where in sorted(located.items(), key=lambda item: -len(item[1])):
        free = (path for path in paths if path not in taken)
        found[paired] = Candidates.in_folders(paths, where)
        if not found[paired]:
            same = next((found[one] for one in found if one != paired and located[one] == where), None)
            found[paired] = same or Candidates.with_suffix(free, where, pairs.is_reference(paired))
            taken |= found[paired].paths
    return {paired: found[paired] for paired in located}


@cache
def suffix_pattern(suffix: str, numbered: bool) -> re.Pattern[str]:
    """`ref` and `ref.png` also find `fox.ref_1.png`."""
    start = "" if suffix[0] in _SEPARATORS else f"[{re.escape(_SEPARATORS)}]"
    word, ending = suffix, f"(?:{_ENDINGS})?"
    if is_image(f".{suffix}"):
        word, ending = stem_of(f".{suffix}")[1:].rstrip("."), re.escape(suffix_of(f".{suffix}"))
    if not word:  # `png`, beside pictures of another kind
        return re.compile(f"{ending}$", re.IGNORECASE)
    number = rf"(?:[._\- ]{'' if word[-1].isdigit() else '?'}(?P<number>\d{{1,9}}))?" if numbered else ""
    return re.compile(f"{start}{re.escape(word)}{number}{ending}$", re.IGNORECASE | re.ASCII)


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _owners(distances: Mapping[str, int], stems: Mapping[str, str], is_beside: bool) -> Callable[[str], list[str]]:
    """Finds the samples that a stem may mean: the nearest, and of those the ones that it names most exactly."""
    best: dict[str, tuple[tuple[int, int], list[str]]] = {}
    for path, distance in distances.items():
        stem = _name(stems[path])
        key, _, word = stem.partition(".")  # WebDataset's key ends at the first dot
        names = [stem, _name(path), companions.subject_of(stem), key if is_beside and word[:1].isalpha() else stem]
        for name in dict.fromkeys(names):
            rank = (distance, names.index(name))
            if rank < best.setdefault(name, (rank, []))[0]:
                best[name] = (rank, [])
            if rank == best[name][0]:
                best[name][1].append(path)
    alike = grouped(best, loosely)

    def owners(stem: str) -> list[str]:
        names = [stem] if stem in best else alike.get(loosely(stem), [])
        return list(dict.fromkeys(path for name in names for path in best[name][1]))

    return owners
