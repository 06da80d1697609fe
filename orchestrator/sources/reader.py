"""Reading a job's data: the index of a shard, and the bytes of an image.

This is where a sample that cannot be used (`Unusable`) is told from storage that is away (`Outage`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator import text
from orchestrator.errors import JobError, Outage, RunError, Unusable
from orchestrator.job import Data, DataSet
from orchestrator.job.data import MASK
from orchestrator.sources import pairs
from orchestrator.sources.base import MAX_IMAGE_BYTES, ImageRef, Record, Sample, Shard, Source
from orchestrator.sources.captions import MAX_CAPTION_BYTES, MAX_CAPTION_CHARACTERS, variants
from orchestrator.sources.formats import caption_files, unread_videos
from orchestrator.sources.images import decoding
from orchestrator.sources.images.isolation import Isolated, directly
from orchestrator.sources.index_cache import concealed
from orchestrator.sources.listing import DatasetInfo, labels_of, open_sources
from orchestrator.sources.shard_cache import CachedShard, ShardCache
from orchestrator.sources.user_stages import Stages
from orchestrator.sources.videos import decoding as videos
from orchestrator.sources.videos import looks_like_video
from orchestrator.sources.videos.files import VideoFile
from orchestrator.storage import Location, is_uri
from orchestrator.storage.location import out_of_resources

File = bytes | VideoFile
"""An image's bytes, or a video that is yet to be read."""
Call = Callable[..., Any]
_HEADER_BYTES = (1 << 16, 1 << 20, MAX_IMAGE_BYTES)  # most headers fit the first; WebP and AVIF need the whole file
_LONG_CAPTION = f"its caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
_LARGE_FILE = f"the file is over the limit of {MAX_IMAGE_BYTES >> 30} GB"
_SHORT = "the video is shorter than the shortest of data.frames"
_REST = " (the rest)"
_CACHED_WINDOWS = 4  # the one in use, the next, the tail of the last, and room for uneven ones


class _Missing(Unusable):
    """There is no such file."""


def cached_size(data: Data, largest: Shard | None) -> tuple[int, int]:
    """The bytes and samples of sequential shards that must be kept, so that none is read twice."""
    return (
        _CACHED_WINDOWS * max(int(data.window_mb * 2**20), largest.bytes if largest else 0),
        _CACHED_WINDOWS * max(data.window_samples, largest.samples if largest else 0),
    )


class Reader:
    """Safe to share between threads."""

    sequential_at_once = 16
    """How many sequential shards may be indexed at a time."""

    def __init__(
        self,
        data: Data,
        datasets: Sequence[DatasetInfo],
        largest: Shard | None = None,
        lead: tuple[int, int] = (0, 0),
        threads: int = 64,
        video_call: Call | None = None,
    ) -> None:
        """`largest` is of the sequential shards. `lead` is the bytes and samples that may be scheduled and unread.

        `video_call` isolates the indexing of every video, for a process that nothing would replace after a hang.
        """
        self._video_call = video_call
        self.sources = open_sources(data, datasets)
        size, samples = cached_size(data, largest)
        self.shard_cache = ShardCache(self.sources, size + lead[0], samples + lead[1])
        self._threads = ThreadPoolExecutor(threads, "read")
        self._labels, self._is_staged = labels_of(datasets), bool(data.stages)

    def shards_ahead(self) -> int:
        """How many sequential shards to read ahead, if the next window is not enough."""
        return 0

    def expect(self, shards: Sequence[Shard], epoch: int) -> None:
        """A coming window has these sequential shards, so those that are kept should stay."""

    def preload(self, shard: Shard) -> None:
        """Read a sequential shard ahead of use. Its errors are met again, and reported, when its images are read."""
        with suppress(Unusable, RunError), self._classify(shard, None):
            self.shard_cache.get(shard)

    def read(self, shard: Shard, ref: ImageRef, length: int = MAX_IMAGE_BYTES + 1) -> File:
        return self._fetch(shard, ref, length, lambda: self.shard_cache.get(shard))

    def read_range(self, shard: Shard, ref: ImageRef, offset: int, length: int) -> bytes:
        """Of a video in a sequential shard."""
        with self._classify(shard, ref):
            return self.shard_cache.get(shard).read(ref.part, length, offset)

    def read_made(self, ref: ImageRef) -> bytes:
        """Its loss is no fault of the sample, so it stops the run."""
        try:
            return Location.parse(ref.path).read()
        except OSError as error:
            cause = f"{text.redact(ref.path)}, which a stage made, cannot be read ({error.strerror or error})"
            raise RunError(f"{cause}. Run the same command, which makes it again if it is gone.") from None

    def read_all(self, wanted: Sequence[tuple[Shard, ImageRef]]) -> list[File | Exception]:
        """Several images at once. One that cannot be read leaves its error in its place."""
        sequential = {shard for shard, ref in wanted if shard.sequential and ref.part}
        loading = {shard: self._threads.submit(self.shard_cache.get, shard) for shard in sequential}
        outages: list[Exception] = []

        def attempt(request: tuple[Shard, ImageRef]) -> File | Exception:
            if outages:  # one has waited long enough for all
                return outages[0]
            try:
                return self._fetch(*request, MAX_IMAGE_BYTES + 1, lambda: loading[request[0]].result())
            except Unusable as error:
                return error
            except (JobError, RunError) as error:
                outages.append(error)
                return error

        # Small files on a disk, and those of sequential shards, come faster than a thread can be handed the work.
        quick = [bool(ref.part) or (0 < ref.size < 1 << 16 and self._is_local(shard, ref)) for shard, ref in wanted]
        started = [None if now else self._threads.submit(attempt, one) for one, now in zip(wanted, quick, strict=True)]
        return [future.result() if future else attempt(one) for one, future in zip(wanted, started, strict=True)]

    def unchanged(self, wanted: Sequence[tuple[Shard, ImageRef]]) -> list[bool]:
        """Whether each image is still the one that was listed. Shards are checked whenever they are read."""

        def check(request: tuple[Shard, ImageRef]) -> bool:
            shard, ref = request
            if ref.is_embedded or ref.is_made or ref.version == "url":
                return True
            try:
                entry = replace(self.sources[shard.dataset].locate(ref.path), retry_seconds=0).stat()
            except (OSError, JobError, Outage):
                return False
            return entry is not None and entry.version == ref.version

        return list((map if all(self._is_local(*one) for one in wanted) else self._threads.map)(check, wanted))

    def _is_local(self, shard: Shard, ref: ImageRef) -> bool:
        return self.sources[shard.dataset].root.is_local and not is_uri(ref.path)

    def index(self, shard: Shard, earlier: Sequence[Record] = (), isolate: bool = False) -> list[Record]:
        """A shard's records with their sizes and captions. What is unchanged since `earlier` is not read again.

        With `isolate`, headers are read in another process, and a file that crashes it is skipped.
        """
        source = self.sources[shard.dataset]
        try:
            with self._classify(shard, None):
                cached = self.shard_cache.get(shard) if shard.sequential else CachedShard(source, shard)
        except Unusable as error:
            reason = f"the shard cannot be read: {error}"
            heading = f"the shard cannot be read: {error.heading or error}"
            return [Record(shard.name, (), {}, skipped=reason, heading=heading)]
        isolated = Isolated()
        call = isolated if isolate else directly
        known = {record.id: record for record in earlier if not record.skipped}

        def complete(record: Record) -> Record:
            if record.skipped:
                return record
            try:
                return self._complete(shard, record, known.get(record.id), cached, call)
            except Unusable as error:
                captions = tuple(one[:1000] for one in record.captions)
                return record._replace(skipped=str(error), heading=error.heading, captions=captions)

        # Threads hide the latency of a network; on a disk they would only contend for the interpreter.
        loose = [ref for record in cached.records for ref in record.fields.values() if not ref.part]
        distant = not all(self._is_local(shard, ref) for ref in loose)
        with isolated:
            records = list((self._threads.map if distant else map)(complete, cached.records))
        if cached.damage:
            records.append(Record(f"{shard.name}{_REST}", (), {}, skipped=cached.damage))
        return records

    def samples(self, shard: Shard, records: Sequence[Record]) -> list[Sample]:
        """Records with the data set's options applied."""
        source, label = self.sources[shard.dataset], self._labels[shard.dataset]
        options, samples = source.options, []
        if source.stage_columns:
            each = map if source.root.is_local else self._threads.map
            records = list(each(partial(self._with_columns, shard), records))
        for one in records:
            captions, recoded = variants(one.captions, options), one.recoded or shard.recoded.get(one.id)
            recoded = recoded and label + recoded
            sample = Sample(
                label + one.id, captions, options.weight, one.fields, one.skipped, recoded, one.heading, one.remarks
            )
            if options.frames and not one.skipped and (short := _too_short(one.fields["image"], options)):
                sample = sample._replace(skipped=short, heading=_SHORT)
            if self._is_staged:
                written = one.captions[0] if one.captions else options.default_caption
                sample = sample._replace(columns=one.columns, written=written)
            if not one.fields and one.id in (shard.name, f"{shard.name}{_REST}"):
                sample = sample._replace(lost=max(1, shard.samples - len(records) + 1))
            samples.append(sample)
        return samples

    def sift(self, shard: Shard, samples: Sequence[Sample], stages: Stages) -> list[Sample]:
        return stages.sift(samples)

    def _with_columns(self, shard: Shard, record: Record) -> Record:
        if record.skipped or record.columns is not None:
            return record
        try:
            with self._classify(shard, None, "the file of its columns"):
                return record._replace(columns=self.sources[shard.dataset].columns_of(record))
        except Unusable as error:
            return record._replace(skipped=str(error), heading=error.heading)

    def _complete(
        self, shard: Shard, record: Record, earlier: Record | None, cached: CachedShard, call: Call
    ) -> Record:
        source = self.sources[shard.dataset]
        record = pairs.checked(record, source.options)
        if file := record.caption_file:
            if earlier and earlier.caption_file == file:
                record = record._replace(captions=earlier.captions, recoded=earlier.recoded)
            elif file.size > MAX_CAPTION_BYTES:
                raise Unusable(_LONG_CAPTION)
            else:
                with self._classify(shard, ImageRef(file.path), "its caption file"):
                    data = source.locate(file.path).read(0, MAX_CAPTION_BYTES)
                record = caption_files.added_to(record, data, file.path, source.options)
        if any(len(caption) > MAX_CAPTION_CHARACTERS for caption in record.captions):
            raise Unusable(_LONG_CAPTION)
        before: Mapping[str, ImageRef] = earlier.fields if earlier else {}
        refs, remark = {}, None
        if MASK not in record.fields and source.format != "folder" and MASK in source.options.paired:
            remark = pairs.WITHOUT_MASK  # a folder's listing has named it
        for name, ref in record.fields.items():
            if source.options.references:  # a table's stated size may be wrong, and decides whether they are cut alike
                ref = ref._replace(width=0, height=0)
            try:
                refs[name] = self._measure(shard, ref, before.get(name), cached, call, name == "image")
            except Unusable as error:
                if not (isinstance(error, _Missing) and name == MASK and source.options.missing_masks == "white"):
                    raise error.in_field("mask" if name == MASK else name) from None
                remark = pairs.MASK_IS_GONE
        return record._replace(
            fields=refs, remarks=(*record.remarks, (remark, record.id)) if remark else record.remarks
        )

    def _measure(
        self, shard: Shard, ref: ImageRef, earlier: ImageRef | None, cached: CachedShard, call: Call, is_own: bool
    ) -> ImageRef:
        """`is_own` says that it is the sample's image, and no paired file."""
        reads_videos = self.sources[shard.dataset].options.reads_videos
        if not ref.version:
            with self._classify(shard, ref):
                entry = self.sources[shard.dataset].locate(ref.path).stat()
            if entry is None:
                raise Unusable(f"{text.redact(ref.path)} is a folder", heading="it is a folder")
            ref = ref._replace(version=entry.version, size=entry.size)
        if ref.width and not self._is_local(shard, ref) and not (reads_videos and is_own):
            return ref
        ref = ref._replace(width=0, height=0)  # a header on a disk is cheap, and knows of rotation
        if earlier and earlier._replace(width=0, height=0, seconds=0) in (ref, concealed(ref)):
            return earlier._replace(path=ref.path)
        head = self._head(shard, ref, cached) if reads_videos else b""
        if is_own and videos.may_be_video(head):
            is_whole = len(head) < _HEADER_BYTES[0]
            file = VideoFile.of(head) if is_whole else self._open(shard, ref, lambda: cached)
            if header := (self._video_call or call)(videos.probe, file, head):
                return ref._replace(**header._asdict())
        for length in _HEADER_BYTES:
            is_read = head and length == _HEADER_BYTES[0] and ref.size <= MAX_IMAGE_BYTES
            head = head if is_read else self._read(shard, ref, length, lambda: cached)
            if looks_like_video(head):
                raise Unusable(f"it is a video: {unread_videos.ADVICE}" if is_own else "it is a video, and not a still")
            try:
                width, height = call(decoding.upright_size, head)
                break
            except decoding.Damaged:
                if len(head) < length or length == MAX_IMAGE_BYTES:
                    raise
        return ref._replace(width=width, height=height)

    def _head(self, shard: Shard, ref: ImageRef, cached: CachedShard) -> bytes:
        """Of what may be a video, which is not held to the size of an image unless it must be taken out whole."""
        unlimited = ref if ref.part else ref._replace(size=min(ref.size, MAX_IMAGE_BYTES))
        return self._read(shard, unlimited, _HEADER_BYTES[0], lambda: cached)

    def _fetch(self, shard: Shard, ref: ImageRef, length: int, cached: Callable[[], CachedShard]) -> File:
        return self._open(shard, ref, cached) if ref.is_video else self._read(shard, ref, length, cached)

    def _open(self, shard: Shard, ref: ImageRef, cached: Callable[[], CachedShard]) -> VideoFile:
        source, classified = self.sources[shard.dataset], partial(self._classify, shard, ref)
        if ref.part and not shard.sequential:  # a database gives a value whole
            return VideoFile.of(self._read(shard, ref, MAX_IMAGE_BYTES + 1, cached))
        if ref.part:
            with classified():
                kept = cached()
            return VideoFile(ref.size, lambda offset, length: kept.read(ref.part, length, offset))
        with classified():
            if ref.is_embedded:
                source.check_unchanged(ref.path, ref.version)
            opened = (location := source.locate(ref.path)).open_ranges()
        size = ref.size if ref.is_embedded else opened.entry.size

        def read(offset: int, length: int) -> bytes:
            with classified():
                return opened.read((ref.offset or 0) + offset, max(0, min(length, size - offset)))

        def check_unchanged() -> None:
            with classified():
                if ref.is_embedded:
                    source.check_unchanged(ref.path, ref.version)
                elif ref.version != "url" and location.stat() != opened.entry:
                    raise Unusable("the file changed while it was read")

        return VideoFile(size, read, check_unchanged, is_distant=not location.is_local)

    def _read(self, shard: Shard, ref: ImageRef, length: int, cached: Callable[[], CachedShard]) -> bytes:
        if ref.is_made:
            return self.read_made(ref)
        if ref.size > MAX_IMAGE_BYTES:
            raise Unusable(_LARGE_FILE)
        with self._classify(shard, ref):
            if shard.sequential and ref.part:
                return cached().read(ref.part, length)
            data = self.sources[shard.dataset].read(ref, length)
        if len(data) > MAX_IMAGE_BYTES:
            raise Unusable(_LARGE_FILE)
        return data

    @contextmanager
    def _classify(self, shard: Shard, ref: ImageRef | None, what: str = "the file") -> Iterator[None]:
        source = self.sources[shard.dataset]
        url = ref.path if ref and ref.version == "url" else None
        try:
            yield
        except Outage as error:
            if url and source.options.skip_unreachable:
                raise Unusable(f"{text.redact(url)} does not answer", heading="its host does not answer") from None
            hint = " To skip the images of dead hosts, set data.skip_unreachable=true." if url else ""
            raise Outage(f"{error}{hint}") from None
        except JobError as error:
            if ref is None or ref.part:
                raise
            raise Unusable(str(error)) from None  # a cell with an address of no known kind
        except (OSError, ValueError) as error:
            if url and not out_of_resources(error):
                kind = _Missing if isinstance(error, FileNotFoundError) else Unusable
                raise kind(f"{text.redact(url)}: {error}", heading=str(error)) from None
            raise _verdict(source, source.locate(ref.path) if ref else source.root, error, what) from None


def _too_short(ref: ImageRef, options: DataSet) -> str | None:
    rate, needed = options.frame_rate, min(options.frames or [1])
    if not ref.is_video or (found := ref.frames_at(rate)) >= needed:
        return None
    return f"{_SHORT}: its {ref.seconds:.2f} s are {found} of {needed} frames at {rate:g} a second"


def _verdict(source: Source, location: Location, error: Exception, what: str) -> Exception:
    if exhausted := out_of_resources(error):
        return exhausted
    if isinstance(error, PermissionError) and not location.is_local:
        return Outage(
            f"Access to {location} was refused ({error}). Renew the credentials and run the same command again."
        )
    if isinstance(error, FileNotFoundError):
        root = source.root
        # An unmounted disk leaves an empty folder, and a bucket has no empty ones.
        if not root.is_web and (next(root.walk(), None) is None if root.is_local else not root.exists()):
            return Outage(
                f"{source.root} is gone or empty on this node. Put it back, or keep the data where every node "
                "can read it, and run the same command again."
            )
        return _Missing(f"{what} is missing ({location})", heading=f"{what} is missing")
    return Unusable(f"{what} cannot be read ({getattr(error, 'strerror', None) or error})")
