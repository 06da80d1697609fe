"""The frames of a clip, chosen by their times as ffmpeg's `fps` filter chooses them.

Each frame's time is rounded to a place at the new rate. A place shows the last frame that is not after it.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
from av.video.frame import PictureType

from orchestrator.errors import Unusable
from orchestrator.sources.videos import limits
from orchestrator.sources.videos.container import REORDERED, Ending, Packet, Video, damaged

_HALF = Fraction(1, 2)
_LOOK_AHEAD = 6  # packets. With fewer than a stream reorders, a few frames are decoded that need not be


class _TooLate(Exception):
    """The first frame after a seek is later than the clip's."""


def frames_of(video: Video, start: int, count: int, fps: float) -> Iterator[tuple[av.VideoFrame, int]]:
    """Each frame with the number of places that it fills. Raises `Unusable` unless they come to `count`."""
    pixels, rate = video.decoder.width * video.decoder.height, Fraction(fps).limit_denominator(1_001_000)
    if video.kind == "mov":  # the others' headers may only guess at it
        limits.check_work((count - 1) / fps * (video.stream.average_rate or 0), pixels)
    since = video.origin + math.ceil((start + _HALF) / rate / video.time_base) - 1 if start else video.origin
    back = math.ceil(1 / video.time_base)
    while True:
        try:
            yield from _Clip(video, start, start + count, rate, since).frames()
            return
        except _TooLate:  # an index may go by the order of storage, and some keyframes only begin a refresh
            since, back = since - back, 2 * back


def first_frame(video: Video) -> av.VideoFrame:
    """From one packet, where that is enough. An edit list may hide it."""
    packet = video.first_packet
    bare = av.Packet(bytes(packet)) if packet.is_discard else packet
    if frames := video.decoder.decode(bare) or video.decoder.decode(None):
        if packet.is_corrupt or frames[0].is_corrupt:
            raise damaged("at 0.0 s")
        return frames[0]
    return next(frames_of(video, 0, 1, 1000))[0]


class _Clip:
    def __init__(self, video: Video, start: int, stop: int, rate: Fraction, since: int) -> None:
        self._video, self._start, self._stop, self._rate, self._since = video, start, stop, rate, since
        self._is_from_first = since <= video.origin or not video.can_seek
        self._ending = Ending(video)
        self._ticks = video.time_base * rate
        self._sound_from = math.inf if video.is_h264 and not self._is_from_first else -math.inf
        """A keyframe of H.264 may only begin to refresh the picture, which is then partly grey until the next."""

    def frames(self) -> Iterator[tuple[av.VideoFrame, int]]:
        held, place = None, self._start
        for time, frame in self._decoded():
            own = min(self._place(time), self._stop)
            if held is None and own > place and not self._is_from_first:
                raise _TooLate
            if held is None and own > place:
                raise damaged("its first frames do not decode")
            if held is not None and own > place:
                yield held, own - place
                place = own
            # The clip's last frames may have been made from later ones, which the decoder still holds.
            later = self._video.decoder.decode(None) if place == self._stop and not frame.interlaced_frame else []
            if any(one.is_corrupt for one in (frame, *later)):
                raise damaged(f"at {self._video.seconds(time):.1f} s")
            if place == self._stop:
                return
            held = frame
        if held is None and not self._is_from_first:
            raise _TooLate
        if held is None:
            raise damaged("no frame decodes")
        self._check_end()
        yield held, self._stop - place

    def _place(self, time: int) -> int:
        ticks = self._ticks
        return (2 * (time - self._video.origin) * ticks.numerator + ticks.denominator) // (2 * ticks.denominator)

    def _check_end(self) -> None:
        """Packets may not say how long the last frame lasts, so the header is believed for one place more."""
        video = self._video
        found, stated = (
            max(1, int(video.seconds(end) * float(self._rate) + 0.5))
            for end in (self._ending.time, video.stated_end() or self._ending.time)
        )
        if self._stop > max(found, min(stated, found + 1)):
            heading = "the video ends before its clip does"
            raise Unusable(f"{heading}, at {video.seconds(self._ending.time):.2f} s", heading=heading)

    def _decoded(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """In the order in which they are shown."""
        video, decoder = self._video, self._video.decoder
        first, may_skip, times = None, False, list[int]()
        for number, (packet, is_shown) in enumerate(self._marked(video.packets(self._since))):
            limits.check_work(number, decoder.width * decoder.height)
            time = video.time_of(packet)
            first = time if first is None else first
            if not number and self._place(first) > self._start and not self._is_from_first:
                raise _TooLate
            if packet.is_corrupt:
                raise damaged(f"at {video.seconds(time):.1f} s")
            if packet.is_keyframe and number:
                self._sound_from = min(self._sound_from, time)
            self._ending.add(packet)
            if not video.has_times:
                heapq.heappush(times, time)
            elif video.kind == "avi":
                packet.pts = time
            decoder.skip_frame = "NONREF" if may_skip and not is_shown else "DEFAULT"
            try:
                frames = decoder.decode(packet)
            except av.InvalidDataError:
                if time >= first:
                    raise
                continue  # it is shown before the keyframe, and needs frames from before that
            # Other codecs' unreferenced frames may be needed by higher layers, and a field by its twin.
            may_skip = (may_skip or bool(frames)) and video.is_h264 and video.kind != "avi"
            may_skip = may_skip and not any(one.interlaced_frame for one in frames)
            yield from self._timed(frames, times, first)
        if first is not None:
            frames = decoder.decode(None)
            decoder.flush_buffers()
            yield from self._timed(frames, times, first)

    def _timed(
        self, frames: Iterable[av.VideoFrame], times: list[int], first: int
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        for frame in frames:
            if (time := heapq.heappop(times) if times else frame.pts) is None:
                raise damaged("a frame has no time")
            if time == first and frame.pict_type == PictureType.I:
                self._sound_from = min(self._sound_from, first)
            if time >= max(first, self._sound_from):
                yield time, frame

    def _marked(self, packets: Iterator[Packet]) -> Iterator[tuple[Packet, bool]]:
        """Each with whether the clip may show it: whether no later frame is known to take its place."""
        video, waiting, near = self._video, deque[Packet](), deque[tuple[int, int]](maxlen=REORDERED + _LOOK_AHEAD)
        for packet in itertools.chain(packets, [None] * _LOOK_AHEAD):
            if packet is not None:
                waiting.append(packet)
                if not packet.is_discard:
                    near.append((time := video.time_of(packet), self._place(time)))
            if waiting and (packet is None or len(waiting) > _LOOK_AHEAD):
                own = video.time_of(oldest := waiting.popleft())
                shown_at = max(self._place(own), self._start)
                yield oldest, not any(time > own and place <= shown_at for time, place in near)
