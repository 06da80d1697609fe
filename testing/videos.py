"""Small videos for tests and benchmarks."""

import io
import subprocess

import av
import numpy as np

_CODECS = {"webm": "libvpx-vp9", "gif": "gif"}
_CONTAINERS = {"mkv": "matroska"}


def moving_square(frames, size=(32, 32), step=1, colour=(230, 40, 40)):
    """(frames, height, width, 3) uint8. The square moves right by `step` pixels a frame, and wraps round."""
    width, height = size
    picture = np.full((height, width, 3), 30, np.uint8)
    picture[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3] = colour
    return np.stack([np.roll(picture, step * frame, axis=1) for frame in range(frames)])


def encoded(frames, kind="mp4", fps=16, **options):
    """The bytes of a file with this ending. `options` are the encoder's."""
    file = io.BytesIO()
    with av.open(file, "w", format=_CONTAINERS.get(kind, kind)) as container:
        stream = container.add_stream(_CODECS.get(kind, "libx264"), rate=fps, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "rgb8" if kind == "gif" else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def ffmpeg(*arguments):
    """What the command writes to its standard output."""
    return subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def remuxed(data, target, times=1, kind="mp4", turn=None, **options):
    """The file's packets, `times` over, written to a path or a file. `options` are the container's.

    `turn` is the degrees anticlockwise, and whether it is then mirrored.
    """
    with av.open(io.BytesIO(data)) as source, av.open(target, "w", _CONTAINERS.get(kind, kind), options) as container:
        streams = [container.add_stream_from_template(one) for one in source.streams]
        if turn:
            streams[0].set_display_rotation(*turn)
        seconds = source.streams[0].duration * source.streams[0].time_base
        for repeat in range(times):
            with av.open(io.BytesIO(data)) as again:
                for packet in again.demux():
                    if packet.size and (packet.stream.type == "video" or 0 <= packet.pts * packet.time_base < seconds):
                        shift = int(repeat * seconds / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = streams[packet.stream_index]
                        container.mux(packet)
    return target
