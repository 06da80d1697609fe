"""The shards of a job's data sets. A run stores each listing that it trains from."""

import base64
import gzip
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from operator import ne

from orchestrator.errors import JobError
from orchestrator.job import Data, DataSet, Stage
from orchestrator.sources import files, hub, links, pairs
from orchestrator.sources.base import Kept, ListingWarnings, Shard, Source
from orchestrator.sources.filtering import selection, syntax
from orchestrator.sources.formats import detection
from orchestrator.storage import Entry, Location, is_uri
from orchestrator.text import count

FORMAT_VERSION = 1


class NoData(JobError):
    """The path is missing or has no image, as when its disk is not mounted."""


_NOT_PASSED = "columns that a stage is not given, since its parameter of that name has a default"
_SHARED = (
    "references and masks that pictures of another data set get too (if by mistake, give each set its own or null)"
)


@dataclass(frozen=True)
class DatasetInfo:
    """One listed data set."""

    format: str
    root: str
    """The folder that its paths are relative to, without the query of a signed address."""
    samples: int
    counted: bool
    captioned: bool | None
    columns: Sequence[str]
    notes: Sequence[str]
    uncaptioned: int = 0
    """Samples that the listing already shows to have no caption."""
    caption_warnings: Sequence[str] = ()
    """Those of `notes` that may explain why. They are not stored, as only a new run is refused for its captions."""
    serious: Sequence[str] = ()
    """Those of `notes` that the summary repeats."""
    name: str = ""
    """The name of the root that the run began with, where that has moved."""

    @property
    def label(self) -> str:
        return self.name or Location.parse(self.root).name


@dataclass(frozen=True)
class Listing:
    datasets: Sequence[DatasetInfo]
    shards: Sequence[Shard]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for shard in self.shards:
            digest.update(shard.fingerprint.encode())
        return digest.hexdigest()

    @cached_property
    def key(self) -> str:
        """It differs wherever the files, their place or the windows do."""
        shapes = [(one.dataset, one.samples, one.bytes, one.repeats) for one in self.shards]
        known = [self.fingerprint, [info.root for info in self.datasets], shapes]
        return hashlib.blake2b(json.dumps(known).encode(), digest_size=16).hexdigest()

    @property
    def formats(self) -> list[str]:
        return [info.format for info in self.datasets]

    @property
    def files(self) -> int:
        """About as many as were listed: a folder's images, and the other formats' files."""
        loose = [name == "folder" for name in self.formats]
        names = {
            (one.dataset, one.name.rpartition(":")[0] or one.name) for one in self.shards if not loose[one.dataset]
        }
        return len(names) + sum(one.samples for one in self.shards if loose[one.dataset])

    def to_bytes(self) -> bytes:
        shards = [asdict(shard) | {"packed": base64.b64encode(shard.packed).decode()} for shard in self.shards]
        for shard in shards:
            shard["held"] = shard.pop("sequential")  # its stored name
        origins = [asdict(info) for info in self.datasets]
        for origin in origins:
            del origin["caption_warnings"]
        # Version 1 has no room for these in a shard or an origin.
        recoded = [shard.pop("recoded") for shard in shards]
        further = [{key: origin.pop(key) for key in ("serious", "name")} for origin in origins]
        stored = {"format_version": FORMAT_VERSION, "origins": origins, "shards": shards, "recoded": recoded}
        return gzip.compress(json.dumps(stored | {"further": further}).encode(), 1, mtime=0)

    @staticmethod
    def from_bytes(data: bytes) -> "Listing":
        stored = json.loads(gzip.decompress(data))
        if stored["format_version"] > FORMAT_VERSION:
            raise JobError("This run was written by a newer orchestrator. Upgrade to carry it on.")
        for shard, recoded in zip_longest(stored["shards"], stored.get("recoded", ())):
            shard |= {"sequential": shard.pop("held"), "recoded": recoded or {}}
        shards = [Shard(**shard | {"packed": base64.b64decode(shard["packed"])}) for shard in stored["shards"]]
        origins = zip_longest(stored["origins"], stored.get("further", ()))
        return Listing([DatasetInfo(**origin, **further or {}) for origin, further in origins], shards)


def list_data(data: Data) -> Listing:
    datasets, shards = [], []
    for number, options in enumerate(data.sets):
        try:
            info, found = _list(options, data.stages, min(data.outage_seconds, 20))  # a wrong address should fail soon
        except FileNotFoundError:
            raise NoData(f"data.path does not exist: {Location.parse(options.path)}. Correct the path.") from None
        except OSError as error:
            raise JobError(
                f"Cannot read data.path {Location.parse(options.path)}: {error}. Check the permissions or credentials."
            ) from None
        datasets.append(info)
        shards += [replace(shard, dataset=number, repeats=shard.repeats * options.repeats) for shard in found]
    return Listing(_with_shared_pairs(data, datasets, shards) if len(datasets) > 1 else datasets, shards)


def _with_shared_pairs(data: Data, datasets: Sequence[DatasetInfo], shards: Sequence[Shard]) -> list[DatasetInfo]:
    """Files pair by name, so two folders that count from 1 get the same masks from one folder beside them."""
    sets = enumerate(zip(data.sets, datasets, strict=True))
    paired = {at for at, (options, info) in sets if info.format == "folder" and pairs.located(options)}
    if len({datasets[at].root for at in paired}) < 2:
        return list(datasets)
    sources, owners, shared = (
        open_sources(data, datasets),
        dict[str, tuple[int, str]](),
        defaultdict[int, set[str]](set),
    )
    for shard in (one for one in shards if one.dataset in paired):
        for record in sources[shard.dataset].records(shard, lambda *_: None):
            own = shard.dataset, f"{datasets[shard.dataset].root}/{record.id}"
            for path in (one.path for one in record.fields.values() if is_uri(one.path) or one.path.startswith("/")):
                if all(map(ne, owners.setdefault(path, own), own)):
                    shared[shard.dataset].add(path)
    found = list(datasets)
    for at, paths in shared.items():
        warnings = ListingWarnings()
        for path in sorted(paths):
            warnings.add(_SHARED, path)
        notes = warnings.lines()
        found[at] = replace(found[at], notes=[*found[at].notes, *notes], serious=[*found[at].serious, *notes])
    return found


def open_sources(data: Data, datasets: Sequence[DatasetInfo]) -> list[Source]:
    sources = []
    for options, info in zip(data.sets, datasets, strict=True):
        given = Location.parse(options.path)
        root = replace(Location.parse(info.root, data.outage_seconds), query=given.query)
        if root.is_web:  # the stored address lacks any password
            root = replace(root, path="/".join([given.path.partition("/")[0], *root.path.split("/")[1:]]))
        sources.append(source := detection.source_for(info.format, options, root, data.stages))
        source.find_files = partial(_find_again, options, root)
    return sources


def labels_of(datasets: Sequence[DatasetInfo]) -> list[str]:
    """What leads each data set's ids."""
    names = [info.label for info in datasets]
    unique = len(set(names)) == len(names)
    return [""] if len(names) == 1 else [f"{name if unique else at + 1}/" for at, name in enumerate(names)]


def uncaptioned(info: DatasetInfo) -> JobError:
    remedy = {
        "folder": "Put a .txt file beside each image or add a metadata.jsonl",
        "webdataset": "Name the members' suffix or JSON key in data.caption_column",
    }.get(info.format, "Add a column called text")
    if info.columns:
        remedy = f"Name one of its columns ({', '.join(info.columns)}) in data.caption_column"
    seen = "".join(f"; {line}" for line in info.caption_warnings)
    return JobError(f"The model needs captions, and {info.root} has none{seen}. {remedy}, or set data.default_caption.")


def _find_again(options: DataSet, root: Location) -> list[Entry]:
    location = root if hub.is_name(options.path) else Location.parse(options.path, root.retry_seconds)
    return _find(options, location, ListingWarnings())[2]


def _find(options: DataSet, location: Location, warnings: ListingWarnings) -> tuple[str, Location, list[Entry]]:
    """The format, the root and the files."""
    root, found = files.find(location, warnings)
    if len(found) == 1 and root == location.parent and found[0].path == location.name and root != location:
        name, found = detection.of_one_file(root, found[0], options)
    else:
        whole = root == location  # a pattern has already chosen its files
        # `save_to_disk` and the hub name every file after its split, so there a stranger's name is a split too.
        strict = any(re.search(r"-\d{5}-of-\d{5}", entry.path) for entry in found[:1000])
        declared = hub.of_card(root, found, options, warnings) if whole else None
        name, found = detection.of_files(root, found if declared is None else declared, options, warnings)
        by_convention = name != "folder" or hub.is_name(options.path) or options.format == "hub"
        if declared is None and (options.split or (whole and by_convention)):
            found = hub.of_split(root, found, options, warnings, names=name != "folder", strict=strict)
        elif name == "folder" and {"train", "test"} <= {entry.path.partition("/")[0] for entry in found}:
            warnings.add("folders that are trained on too, unless data.split=train is set", "test")
        if name == "folder" and not whole and not root.is_web:
            found = detection.with_captions(root, found, options)
        if name != "folder":  # a folder's images are compared with their captions
            found = links.once(root, found, warnings)
    return name, root, found


def _kept(options: DataSet, kept: Kept | None, location: Location, warnings: ListingWarnings) -> str:
    """The note of what the filter has done."""
    if kept is None:
        raise selection.no_columns(location)
    if not kept.is_whole:
        return (
            f"data.filter keeps {kept.kept:,} of the first {count(kept.rows, 'row')}, and is applied as more are read"
        )
    if kept.rows and not kept.kept:
        cause = (
            f"data.filter ({(options.filter or '')[:200]}) keeps none of the {count(kept.rows, 'row')} of {location}"
        )
        seen = "".join(f"; {line}" for line in warnings.lines() if "data.filter" in line)
        raise JobError(f"{cause}{seen}. Loosen it. A null meets no comparison.")
    return f"data.filter keeps {kept.kept:,} of {count(kept.rows, 'row')} ({100 * kept.kept / max(1, kept.rows):.3g}%)"


def _list(options: DataSet, stages: Sequence[Stage], retry_seconds: float) -> tuple[DatasetInfo, list[Shard]]:
    if options.filter:
        syntax.parse(options.filter)  # before a listing that may take minutes
    warnings = ListingWarnings()
    location = Location.parse(hub.pin(options.path) if hub.is_name(options.path) else options.path, retry_seconds)
    name, root, found = _find(options, location, warnings)
    source = detection.source_for(name, options, root, stages)
    contents = source.scan(found, warnings) if found else None
    filtered = (
        [_kept(options, contents.kept, location, warnings)]
        if options.filter and contents and (contents.shards or contents.kept)
        else []
    )
    if contents is None or not contents.shards:
        seen = "".join(f"; {line}" for line in warnings.lines())
        what = "videos or images" if options.reads_videos else "images"
        remedy = (
            f"Give a folder with {what} or shards in it" if name == "folder" else f"Add samples to its {name} files"
        )
        raise NoData(f"data.path holds no {what}: {location}{seen}. {remedy}.")
    selection.require_for_stages(source, contents.columns, location)
    for stage in stages:
        for parameter in set(getattr(stage.function, "defaults", ())).intersection(contents.columns):
            warnings.add(_NOT_PASSED, f"{parameter} in {os.path.basename(stage.function)}", serious=True)
    info = DatasetInfo(
        name,
        str(replace(root, query="")),
        sum(shard.samples for shard in contents.shards),
        contents.counted,
        contents.captioned,
        contents.columns,
        [*contents.remarks, *filtered, *warnings.lines()],
        contents.uncaptioned,
        warnings.lines(only=warnings.about_captions),
        warnings.lines(only=warnings.serious),
    )
    return info, contents.shards
