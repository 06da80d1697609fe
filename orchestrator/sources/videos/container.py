"""An open video: its one stream of pictures, their packets, and when they begin and end."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, TypeAlias

import av
from av.stream import Discard, Disposition

from orchestrator.errors import Unusable
from orchestrator.sources.images import isolation
from orchestrator.sources.videos import animation_demuxer, demuxer, limits, wholeness
from orchestrator.sources.videos.files import Buffered, VideoFile

REORDERED = 16
"""The most packets by which a frame is stored out of its place."""
CUT_OFF = "the video is cut off"
_NOT_MOVING = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_ALPHA = "matroska_block_additional"
_NEAR_ZERO = Fraction(1, 5)  # seconds
_DECODER = {"max_pixels": str(2 * limits.MAX_FRAME_PIXELS)}  # it counts padding, and `check_frame` has a better reason

Packet: TypeAlias = "av.Packet[Any]"


def damaged(cause: object) -> Unusable:
    return Unusable(f"the video is damaged or cut off ({cause})", heading="the video is damaged or cut off")


@contextmanager
def opened(file: VideoFile, head: bytes = b"") -> Iterator["Video"]:
    """Inside, FFmpeg's errors become `Unusable`, and those of storage stay what they are."""
    limits.check_file(file.size)
    buffered = Buffered(file, head)
    head = buffered.at(0, wholeness.HEAD_BYTES)
    if (kind := demuxer(head) or animation_demuxer(head)) is None:
        raise Unusable("not a video")
    if wholeness.is_cut_off(kind, buffered):
        raise Unusable(CUT_OFF)
    buffered.seek(0)
    # With the demuxer named and no protocol allowed, nothing in the file can lead to another file or an address.
    options = {"protocol_whitelist": "none", "format_whitelist": kind}
    if kind != "avi":  # FFmpeg would decode the first frames, to learn what these containers' headers say
        options |= {"codec_whitelist": "none", "probesize": "32"}
    try:
        with av.open(
            buffered, "r", format=kind, options=_DECODER, container_options=options, metadata_errors="replace"
        ) as container:
            yield Video(container, kind, buffered, head)
    except MemoryError as error:
        buffered.check()
        if isinstance(error, av.FFmpegError):  # which is also its answer to an absurd number in a header
            raise damaged(error.strerror) from None
        raise
    except (av.FFmpegError, Unusable) as error:
        buffered.check()
        raise (error if isinstance(error, Unusable) else damaged(error.strerror)) from None
    buffered.check()


class Video:
    """Times are in the stream's `time_base`."""

    def __init__(self, container: av.container.InputContainer, kind: str, file: Buffered, head: bytes) -> None:
        self._container, self._file, self.kind = container, file, kind
        self._states_size = wholeness.stated_size(kind, head) is not None
        moving = [one for one in container.streams.video if not one.disposition & _NOT_MOVING]
        if not moving:
            raise Unusable("it has sound and no video" if container.streams.audio else "it has no video stream")
        self.stream = next((one for one in moving if one.disposition & Disposition.default), moving[0])
        if self.stream.codec_context is None or not self.stream.time_base:
            raise Unusable("PyAV has no decoder for the video's codec")
        self.time_base: Fraction = self.stream.time_base
        self.decoder = self.stream.codec_context
        limits.check_frame(self.decoder.width, self.decoder.height)
        self.decoder.thread_count = 1
        # Unless it is strict, H.264's decoder guesses how far frames are reordered, and drops one when it was wrong.
        self.decoder.options = _DECODER | ({"strict": "strict"} if self.is_h264 else {})
        self.has_times = kind != "avi" or not self.decoder.has_b_frames
        """AVI stores no times, so those of reordered frames are known only by counting from the start."""
        self.can_seek = self.has_times and kind not in ("gif", "apng")
        for other in container.streams:
            if other.index != self.stream.index and kind != "matroska":  # which reads them anyway
                other.discard = Discard.all
        self._check_whole()
        self._packets, self._counted = self._demux(), 0
        self._first = self._read_first()
        self.first_packet = self._first[0]
        self.origin = min(self.time_of(one) for one in self._first if not one.is_discard)

    @property
    def is_h264(self) -> bool:
        return self.decoder.name == "h264"

    def time_of(self, packet: Packet) -> int:
        time = packet.dts if self.kind == "avi" or packet.pts is None else packet.pts
        if time is None:
            raise damaged("a frame has no time")
        return time

    def packets(self, since: int | None = None) -> Iterator[Packet]:
        """From the keyframe at or before a time, as far as the file's index knows, or else from the first."""
        first, self._first = self._first, []
        if not first or (since is not None and since > self.origin and self.can_seek):
            self._container.seek(max(self.origin, since or self.origin), stream=self.stream)
            first, self._packets = [], itertools.dropwhile(lambda one: not one.is_keyframe, self._demux())
        return itertools.chain(first, self._packets)

    def seconds(self, end: int) -> float:
        return float((end - self.origin) * self.time_base)

    def stated_end(self) -> int | None:
        """That of the last frame, where the header gives it for this stream and not for a longer one."""
        stream, container = self.stream, self._container
        if self.kind == "mov" or (self.kind == "avi" and self._states_size):
            is_listed = stream.frames and len(stream.index_entries) and not self._is_fragmented() and self._is_even()
            return self.origin + stream.duration if is_listed and stream.duration else None
        if self.kind != "matroska" or not container.duration or not self._states_size:
            return None
        if abs(self.origin * self.time_base) > _NEAR_ZERO:  # some writers state the length, and others the end
            return None
        end = Fraction(container.duration, av.time_base)
        if tag := re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d\.\d{1,9})", stream.metadata.get("DURATION", "")):
            end = min(end, 3600 * int(tag[1]) + 60 * int(tag[2]) + Fraction(tag[3]))
        elif len(container.streams) > 1:
            return None
        return round(end / self.time_base)

    def found_end(self) -> int:
        """From the packets after the last keyframe that the file's index has."""
        entries, ending = self.stream.index_entries, Ending(self)
        far = self.origin + int(limits.MAX_SECONDS / self.time_base)
        if self.kind == "mov" and len(entries):
            far = min(far, entries[len(entries) - 1].timestamp)
        for packet in self.packets(far):
            ending.add(packet)
            limits.check_length(self.seconds(ending.time))
        return ending.time

    def _is_fragmented(self) -> bool:
        return self.kind == "mov" and len(self.stream.index_entries) > self.stream.frames

    def _is_even(self) -> bool:
        """Whether the rate is steady at both ends. MP4 states the length by the order of storage, which else is off."""
        entries = self.stream.index_entries
        ends = entries[:REORDERED], entries[max(0, len(entries) - REORDERED) :]
        steps = [after.timestamp - one.timestamp for end in ends for one, after in itertools.pairwise(end)]
        return self.kind != "mov" or not steps or max(steps) < 1.5 * min(steps)

    def _check_whole(self) -> None:
        entries = self.stream.index_entries
        if self.kind == "mov" and len(entries):
            last = entries[len(entries) - 1]
            if last.pos + last.size > self._file.size:
                raise Unusable(CUT_OFF)

    def _demux(self) -> Iterator[Packet]:
        blocks, has_gap, end = wholeness.Blocks() if self.kind == "matroska" else None, False, None
        for packet in self._container.demux() if blocks else self._container.demux(self.stream):
            self._file.check()
            isolation.note_progress()
            self._counted += 1
            if self._counted > limits.MAX_PACKETS:
                raise damaged("it does not end")
            if blocks and packet.size and packet.pos is not None:
                size = packet.size + sum(one.data_size for one in packet.iter_sidedata() if one.data_type == _ALPHA)
                has_gap |= blocks.follows_gap(packet.pos, size)
            if not packet.size or packet.stream_index != self.stream.index:
                continue
            if blocks:  # bytes alone may be padding, and time alone a variable rate
                time, duration = self.time_of(packet), packet.duration or 0
                packet.is_corrupt |= has_gap and end is not None and time > end + duration // 2
                has_gap, end = False, max(time + duration, end or 0)
            yield packet
        self._file.check()
        if blocks and not self._states_size and blocks.ends_within_next(self._file):
            raise Unusable(CUT_OFF)

    def _read_first(self) -> list[Packet]:
        """Up to the first that is shown. An edit list hides those before it, which the decoder still needs."""
        first, shown = list[Packet](), 0
        for packet in itertools.dropwhile(lambda one: self.can_seek and not one.is_keyframe, self._packets):
            first.append(packet)
            limits.check_work(len(first), self.decoder.width * self.decoder.height)
            shown += not packet.is_discard
            if shown > (REORDERED if first[0].is_discard else 0):
                break
        if not shown:
            raise Unusable("the video has no frames")
        return first


class Ending:
    """When the last of the frames so far ends."""

    def __init__(self, video: Video) -> None:
        self._video, self._last, self._before, self._duration = video, video.origin, video.origin, 0

    def add(self, packet: Packet) -> None:
        if packet.is_discard:
            return
        if (time := self._video.time_of(packet)) >= self._last:
            self._before, self._last, self._duration = self._last, time, packet.duration or 0
        else:
            self._before = max(self._before, time)

    @property
    def time(self) -> int:
        return self._last + (self._duration or self._last - self._before or 1)
