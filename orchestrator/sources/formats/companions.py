"""Which images of a folder or a tar only go with another: its masks, depth maps and control images.

A word such as `mask` never decides alone. There must be a picture that the image is named after, and the image must
have no caption of its own. Where the names could also be a coincidence, it stays a sample and the user is told.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.job import DataSet
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.formats import paths

LEFT_OUT = "masks and control images that are left out, since each is named after a picture and has no caption"
DOUBTFUL = "images that are trained on, though named like another's mask or control image (if so, move them out)"

# Of `a.target.png`, `a.source.png` and `a.mask.png`, the one whose word has the lowest rank is the picture.
_FILLER, _PICTURE, _SOURCE, _MAP = range(4)
_WORDS = {
    _FILLER: "map data dir file path anything pixel value",
    _PICTURE: "image img picture photo rgb target tgt output gt after edited result end hq hr",
    _SOURCE: "source src input original orig before reference ref start lq lr",
    _MAP: "mask masked masklabel condlabel matte alpha trimap inpaint inpainting seg segmentation semantic label "
    "annotation depth disparity midas zoe normal edge canny hed softedge line lineart scribble sketch mlsd pose "
    "openpose dwpose densepose skeleton control controlnet ctrl cond condition conditional conditioning hint guide "
    "matting guidance keypoint contour outline parsing kontext",
}
_RANKS = {
    word + joined + plural: rank
    for rank, words in _WORDS.items()
    for word in words.split()
    for joined in ("", "image", "img", "map")
    for plural in ("", "s")
}
_TELLING = frozenset(word for word, rank in _RANKS.items() if rank >= _SOURCE)
_LETTERS, _DIGITS, _SEPARATOR = re.compile(r"[^\W\d_]+"), re.compile(r"\d+"), re.compile(r"[._\- ]+")
# OneTrainer's endings and ai-toolkit's folder mean nothing else, whatever a tagger has since put beside them.
_RESERVED = re.compile(r"-(mask|cond)label\d*\.\w+$|(^|/)_controls/")
_FOR_MASKS = "mask|masklabel|matte"
_FOR_REFERENCES = "condlabel|source|src|input|original|before|reference|ref|start|control|kontext"
_REPEATS = re.compile(r"[1-9]\d*_")
_FOR_PICTURES = re.compile(r"[1-9]\d*_|(train|data|dataset)$")
_LONGEST_LABEL = 48
_MOST = 100  # companions of a picture in one folder


class _Labelled(NamedTuple):
    """A name such as `fox_depth_2`, taken apart."""

    subject: str
    rank: int
    number: str
    separator: str
    """Empty where the label comes first."""


def find(
    images: Sequence[str], captioned: Collection[str], warnings: ListingWarnings, options: DataSet | None = None
) -> set[str]:
    """The images to leave out. `captioned` are those with a caption file or a metadata row of their own."""
    suspects = list(_suspects(images))
    left_out, doubtful = {path for path in suspects if _RESERVED.search(path)}, set[str]()
    for rule in (_by_name, _by_folder) if suspects else ():
        for path, is_sure in rule([one for one in images if one not in left_out], suspects, captioned):
            (left_out if is_sure and path not in captioned else doubtful).add(path)
    if 0 < len(captioned) < len(images) - len(left_out):
        doubtful.update(_under_other_words([one for one in images if one not in left_out], captioned))
    advice = _advice(left_out, options) if options else ""
    for remark, found in ((LEFT_OUT + advice, left_out), (DOUBTFUL, doubtful - left_out)):
        for path in sorted(found):
            warnings.add(remark, path, serious=True)
    return left_out


def _advice(left_out: Collection[str], options: DataSet) -> str:
    """The settings that would use them, of those that are unset."""
    uses, stills = {}, [path for path in left_out if not paths.is_video(path)]
    if not options.mask and (where := _commonest(stills, _FOR_MASKS)):
        uses["masks"] = f"data.mask={where}"
    if not (options.references or "control" in options.paired) and (where := _commonest(stills, _FOR_REFERENCES)):
        uses["an edit model's references"] = f"data.references={where}"
    said = "; ".join(f"for {use}, set {setting}" for use, setting in uses.items())
    return said and f" ({said})"


def _commonest(images: Collection[str], words: str) -> str | None:
    """The suffix or the folder, with one of `words`, that most of the images have."""
    label = re.compile(rf"[._\- ]({words})(_?(image|img))?$", re.IGNORECASE)
    folder = re.compile(rf"(.*[._\- ])?({words})s?([._\- ].*)?", re.IGNORECASE)
    found = Counter[str]()
    for path in sorted(images):
        *folders, name = stem_of(path).split("/")
        if named := next(filter(folder.fullmatch, folders), None) or ((match := label.search(name)) and match[0]):
            found[named] += 1
    return found.most_common(1)[0][0] if found else None


def _suspects(images: Sequence[str]) -> Iterator[str]:
    """Those with a telling word anywhere in their path. Most have none, so many are searched at once."""
    for start in range(0, len(images), 64):
        if _tells("/".join(some := images[start : start + 64])):
            yield from filter(_tells, some)


def stem_of(path: str) -> str:
    """The suffix of `fox.mask` is part of its name."""
    stem, dot, suffix = path.rpartition(".")
    return stem if dot and "/" not in suffix and suffix.lower() not in _TELLING else path


def subject_of(stem: str) -> str:
    """`fox` for `fox.target` or `fox_image`, under which the picture's caption and partners may lie."""
    folder, slash, name = stem.rpartition("/")
    subjects = [one.subject for one in _labels(name) if one.rank == _PICTURE and one.separator and not one.number]
    return folder + slash + subjects[0] if subjects else stem


def names_a_picture(column: str) -> bool:
    return _rank(column) == _PICTURE


def is_for_companions(folder: str) -> bool:
    return _folder_rank(folder) >= _SOURCE


@functools.lru_cache(maxsize=4096)
def _folder_rank(folder: str) -> int:
    """One word is enough, as in `cat_masks`."""
    return max((_RANKS.get(word, _FILLER) for word in _LETTERS.findall(folder.lower())), default=_FILLER)


def _tells(name: str) -> bool:
    return not _TELLING.isdisjoint(_LETTERS.findall(name.lower()))


@functools.lru_cache(maxsize=4096)
def _rank(label: str) -> int:
    """`_FILLER` unless all its words are known."""
    ranks = [_RANKS.get(word) for word in _LETTERS.findall(label.lower())]
    return _FILLER if None in ranks else max(filter(None, ranks), default=_FILLER)


def _labels(name: str) -> Iterator[_Labelled]:
    """Each way to read a name as a subject and a label, the longest label first."""
    cuts = [cut for cut in _SEPARATOR.finditer(name) if cut.start()]
    for cut in cuts:
        label = name[cut.end() :]
        if len(label) <= _LONGEST_LABEL and label[:1].isalpha() and (rank := _rank(label)):
            yield _Labelled(name[: cut.start()], rank, " ".join(_DIGITS.findall(label)), cut[0])
    if cuts and (label := name[: cuts[0].start()]).isalpha() and (rank := _rank(label)):
        yield _Labelled(name[cuts[0].end() :], rank, "", "")


def _parts(path: str) -> tuple[str, str]:
    folder, _, name = stem_of(path).lower().rpartition("/")
    return folder, name


def _stands_apart(path: str, picture: str, captioned: Collection[str]) -> bool:
    """Two photographs of one collection would be captioned and stored alike."""
    return picture in captioned or paths.suffix_of(path) != paths.suffix_of(picture)


def _by_name(images: Sequence[str], suspects: Sequence[str], captioned: Collection[str]) -> Iterator[tuple[str, bool]]:
    """`fox.depth.png` or `fox_mask.png` beside `fox.jpg`, and whether it is sure."""
    named = [path for path in suspects if _tells(path.rpartition("/")[2])]
    folders = {_parts(path)[0] for path in named}
    pictures: dict[tuple[str, str, str], tuple[int, str]] = {}  # by folder, subject and number
    sizes: dict[str, int] = defaultdict(int)
    for path in images if named else ():
        folder, name = _parts(path)
        if folder in folders:
            sizes[folder] += 1
            whole = [(name, "", _FILLER), (path.rpartition("/")[2].lower(), "", _FILLER)]
            subject, dot, word = name.rpartition(".")
            if dot and word[:1].isalpha() and not _rank(word):  # a tar's field may have any name, as in fox.frame.jpg
                whole.append((subject, "", _PICTURE))
            for subject, number, rank in (*whole, *((one.subject, one.number, one.rank) for one in _labels(name))):
                key = (folder, subject, number)
                pictures[key] = min(pictures.get(key, (rank, path)), (rank, path))
    pairs: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for path in named:
        folder, name = _parts(path)
        for label in _labels(name):
            for number in (label.number, ""):
                rank, picture = pictures.get((folder, label.subject, number), (_MAP, path))
                if picture != path and label.rank > max(rank, _PICTURE):
                    pairs[folder].setdefault(path, (picture, label.separator))
    for folder, found in pairs.items():
        paired = len({picture for picture, _ in found.values()})
        is_usual = paired > 1 and 2 * paired >= sizes[folder] - len(found)
        for path, (picture, separator) in found.items():
            if is_usual or path not in captioned:
                is_plain = separator == "." or (is_usual and bool(separator))
                yield path, is_plain or _stands_apart(path, picture, captioned)


def _by_folder(
    images: Sequence[str], suspects: Sequence[str], captioned: Collection[str]
) -> Iterator[tuple[str, bool]]:
    """The images of a folder such as `masks`, most of which have a namesake elsewhere in the folder above it."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    remaining = set(images)
    for path in suspects:
        folders = path.split("/")[:-1]
        for depth, folder in enumerate(folders):
            if path in remaining and is_for_companions(folder):
                groups[tuple(folders[: depth + 1])].append(path)
    # A folder that holds nearly all the images holds the data itself.
    groups = {
        folder: members for folder, members in groups.items() if len(members) <= _MOST * (len(images) - len(members))
    }
    parents = {folder[:-1] for folder in groups}
    pictures: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    for path in images if groups else ():
        above = tuple(path.split("/")[:-1])
        for depth in range(len(above), -1, -1):
            if above[:depth] in parents:
                for name in {_parts(path)[1], subject_of(_parts(path)[1])}:
                    pictures[above[:depth], name].append(path)
            if depth and _folder_rank(above[depth - 1]) == _MAP and path not in captioned:
                break
    for group, members in groups.items():
        pairs = {path: picture for path in members if (picture := _namesake(path, group, pictures))}
        if 2 * len(pairs) >= len(members):
            signs = sum(_is_no_coincidence(path, picture, group, captioned) for path, picture in pairs.items())
            # kohya's `10_mask` is a caption. Masks whose pictures were deleted go with the rest of their folder.
            is_sure = 2 * signs > len(pairs) and not _REPEATS.match(group[-1])
            is_sure &= 2 * sum(path in captioned for path in members) <= len(members)
            yield from ((path, is_sure) for path in (members if is_sure else pairs))


def _namesake(
    path: str, group: tuple[str, ...], pictures: Mapping[tuple[tuple[str, ...], str], list[str]]
) -> str | None:
    name, inside = _parts(path)[1], "/".join(group) + "/"
    # musubi-tuner numbers a picture's control images, and some programs add their suffix to the picture's.
    names = [name, *(label.subject for label in _labels(name)), re.sub(r"_\d+$", "", name), paths.stem_of(name)]
    found = (picture for one in names for picture in pictures.get((group[:-1], one), [])[:100])
    return next((picture for picture in found if not picture.startswith(inside)), None)


def _is_no_coincidence(path: str, picture: str, group: tuple[str, ...], captioned: Collection[str]) -> bool:
    """Class folders such as `hat` and `mask` may each count their files from 1, and `originals` may be the data."""
    folders, rank = picture.split("/")[len(group) - 1 : -1], _folder_rank(group[-1])
    if picture in captioned or any(_FILLER < _folder_rank(one) < rank or _FOR_PICTURES.match(one) for one in folders):
        return True
    is_numbered = _parts(path)[1].rstrip(")")[-1:].isdigit()
    is_mirrored = folders == path.split("/")[len(group) : -1]
    return is_mirrored or (rank == _MAP and (not is_numbered or _stands_apart(path, picture, captioned)))


def _under_other_words(images: Sequence[str], captioned: Collection[str]) -> Iterator[str]:
    """Images without a caption that are named after a picture with one, as `fox.xyz.png` or a folder of namesakes."""
    folders = {path.rpartition("/")[0].lower() for path in captioned}
    split = ((path, *path.lower().rpartition("/")) for path in images if path not in captioned)
    bare = [path for path, folder, _, name in split if folder not in folders or name.count(".") > 1]
    if not bare:
        return
    pictures = {(folder, one) for folder, name in map(_parts, captioned) for one in (name, paths.stem_of(name))}
    names = {name for _, name in pictures}
    for folder, members in paths.grouped(bare, lambda path: _parts(path)[0]).items():
        named = {path: _parts(path)[1] for path in members}
        if folder not in folders and names.issuperset(named.values()):
            yield from members
        for path, name in named.items():
            subject, dot, word = name.rpartition(".")
            if dot and word[:1].isalpha() and (folder, subject) in pictures:
                yield path
