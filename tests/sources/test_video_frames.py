"""A video's size, length and frames, against the ffmpeg command's."""

import io
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.errors import Unusable
from orchestrator.sources.base import ImageRef
from orchestrator.sources.images import decoding as stills
from orchestrator.sources.videos import decoding, limits, looks_like_video
from orchestrator.sources.videos.files import VideoFile
from testing import helpers
from testing.helpers import difference
from testing.videos import encoded, ffmpeg, moving_square, remuxed

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command")
SIZE = (48, 32)
UNEVEN = "-vf select='not(mod(n,7))+lt(mod(n,20),6)' -fps_mode vfr"
FULL = "-vf scale=out_range=pc -color_range pc"
H264 = "-c:v libx264 -chroma_sample_location center"  # older versions of ffmpeg take that for granted
VP9 = "-c:v libvpx-vp9 -cpu-used 8"
OUTPUTS = {
    "plain.mp4": H264,
    "plain.mov": "-c:v prores",
    "plain.mkv": H264,
    "plain.webm": VP9,
    "plain.avi": "-c:v mjpeg",
    "reordered.avi": H264,
    "plain.gif": "-r 10",
    "plain.apng": "-r 10",
    "uneven.mp4": f"{H264} {UNEVEN}",
    "uneven.webm": f"{VP9} {UNEVEN}",
    "full.mp4": f"{H264} {FULL}",
    "full.webm": f"{VP9} {FULL}",
    "bt709.mp4": f"{H264} -vf scale=out_color_matrix=bt709 -colorspace bt709",
    "ten-bit.mp4": f"{H264} -pix_fmt yuv420p10le",
    "anamorphic.mp4": f"{H264} -vf setsar=4/3",
    "open-gop.mp4": f"{H264} -x264-params open-gop=1:b-adapt=0:scenecut=0",
    "refreshed.mp4": f"{H264} -x264-params intra-refresh=1",
    "offset.mkv": f"{H264} -output_ts_offset 7.3",
    "offset.mp4": f"{H264} -output_ts_offset 7.3",
    "sound.mp4": f"{H264} -map 1",
    "sound.mkv": f"{H264} -map 1 -c:a aac",
    "streamed.mkv": f"{H264} -map 1 -c:a aac -live 1",
    "fragmented.mp4": f"{H264} -map 1 -movflags frag_keyframe+empty_moov",
    "interlaced.mp4": f"{H264} -vf tinterlace=interleave_top,setfield=tff -flags +ildct",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two seconds at 30 frames a second, each unlike the last. Any sound lasts for three."""
    folder, arguments = tmp_path_factory.mktemp("videos"), []
    scene = np.asarray(helpers.picture(0, (8, 8)).resize((256, 32), Image.Resampling.BICUBIC))
    (folder / "raw").write_bytes(np.stack([scene[:, 3 * at : 3 * at + 48] for at in range(60)]).tobytes())
    for name, options in OUTPUTS.items():
        usual = "-pix_fmt yuv420p" if "libx264" in options or "vpx" in options else ""
        arguments += [*f"-map 0 -g 12 -threads 1 {usual} {options}".split(), folder / name]
    inputs = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "48x32", "-r", 30, "-i", folder / "raw"]
    ffmpeg(*inputs, "-f", "lavfi", "-i", "sine=d=3:r=8000", *arguments)
    ffmpeg("-ss", 0.5, "-i", folder / "plain.mp4", "-c", "copy", folder / "edited.mp4")
    for name, turn in TURNS.items():
        remuxed((folder / "plain.mp4").read_bytes(), str(folder / name), turn=turn)
    return folder


TURNS = {"90.mp4": (90,), "180.mp4": (180,), "270.mp4": (270,), "mirrored.mp4": (0, True), "both.mp4": (90, True)}
COMPARED = [*(name for name in OUTPUTS if name != "interlaced.mp4"), "edited.mp4", *TURNS]
SIZES = {"anamorphic.mp4": (64, 32), "90.mp4": (32, 48), "270.mp4": (32, 48), "both.mp4": (32, 48)}


def scaling(size, options=""):
    return f"scale={size[0]}:{size[1]}:flags=bicubic+accurate_rnd+full_chroma_int{options},format=rgb24"


def frames_in(data, size):
    return np.frombuffer(data, np.uint8).reshape(-1, size[1], size[0], 3)


@pytest.fixture(scope="module")
def shown(made):
    """What ffmpeg gives of each at 16 frames a second."""
    inputs, outputs = [], []
    for at, name in enumerate(COMPARED):
        filters = f"setpts=PTS-STARTPTS,fps=16,{scaling(SIZES.get(name, SIZE))}"
        inputs += ["-i", made / name]
        outputs += ["-map", f"{at}:v", "-vf", filters, "-fps_mode", "passthrough", made / f"{name}.rgb"]
    ffmpeg(*inputs, *outputs)
    return {name: frames_in((made / f"{name}.rgb").read_bytes(), SIZES.get(name, SIZE)) for name in COMPARED}


def whole(data, fps=16):
    header = decoding.probe(file := VideoFile.of(data))
    return decoding.render(file, header[:2], fps=fps, frames=ImageRef("", seconds=header.seconds).frames_at(fps))


def worst(clip, other):
    assert clip.shape == other.shape
    return max(map(difference, clip, other))


@needs_ffmpeg
@pytest.mark.parametrize("name", COMPARED)
def test_frames_are_those_of_ffmpeg_from_the_start_and_after_a_seek(name, made, shown):
    clip = whole(data := (made / name).read_bytes())
    assert worst(clip, shown[name]) < 0.5
    for start in (1, 5, 6, 7, 13, len(clip) - 3, len(clip) - 1):  # the keyframes are at 6.4 and 12.8
        part = clip[start : start + 3]
        window = decoding.render(VideoFile.of(data), SIZES.get(name, SIZE), fps=16, start=start, frames=len(part))
        assert np.array_equal(window, part)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "before", "filters"),
    [
        ("180.mp4", ["-noautorotate"], f"fps=16,{scaling(SIZE)}"),
        ("mirrored.mp4", ["-noautorotate"], f"fps=16,{scaling(SIZE)}"),
        ("uneven.mp4", [], f"setpts=N/12/TB,fps=16,{scaling(SIZE)}"),
        ("plain.mp4", [], f"fps=16:round=up,{scaling(SIZE)}"),
        ("full.webm", [], f"fps=16,{scaling(SIZE, ':in_range=tv')}"),
        ("bt709.mp4", [], f"fps=16,{scaling(SIZE, ':in_color_matrix=bt601')}"),
    ],
)
def test_the_comparison_fails_where_a_property_is_ignored(name, before, filters, made):
    careless = frames_in(ffmpeg(*before, "-i", made / name, "-vf", filters, "-f", "rawvideo", "-"), SIZE)
    assert worst(whole((made / name).read_bytes())[:24], careless[:24]) > 2


@needs_ffmpeg
@pytest.mark.parametrize("fps", [7.5, 50])
def test_other_rates_drop_and_repeat_the_frames_that_ffmpeg_does(fps, made):
    raw = ffmpeg("-i", made / "uneven.mp4", "-vf", f"fps={fps},{scaling(SIZE)}", "-f", "rawvideo", "-")
    assert worst(whole((made / "uneven.mp4").read_bytes(), fps), frames_in(raw, SIZE)) < 0.5


@needs_ffmpeg
def test_an_interlaced_frame_shows_one_moment(made):
    clip, moments = whole((made / "interlaced.mp4").read_bytes(), 15), frames_in((made / "raw").read_bytes(), SIZE)
    woven = moments[::2].copy()
    woven[:, 1::2] = moments[1::2, 1::2]
    assert (
        np.abs(np.diff(clip.astype(int), 2, axis=1)).mean() < np.abs(np.diff(woven.astype(int), 2, axis=1)).mean() / 3
    )
    assert difference(clip, moments[::2]) < difference(clip, moments[1::2])


@needs_ffmpeg
@pytest.mark.parametrize("name", ["90.mp4", "both.mp4", "anamorphic.mp4"])
def test_a_clip_is_cut_and_flipped_as_its_frames_would_be_as_stills(name, made, shown):
    file, still = VideoFile.of((made / name).read_bytes()), helpers.encoded(Image.fromarray(shown[name][4]))
    for position, flip in ((0, False), (0.8, True)):
        (frame,) = decoding.render(file, (16, 16), position, flip, fps=16, start=4)
        assert difference(frame, stills.render(still, (16, 16), position, flip)) < 3
        assert difference(frame, stills.render(still, (16, 16), 1 - position, flip)) > 6


@needs_ffmpeg
@pytest.mark.parametrize(
    "name", ["plain.mp4", "plain.mkv", "plain.webm", "plain.avi", "plain.gif", "plain.apng", "streamed.mkv"]
)
def test_a_cut_off_file_is_refused_when_it_is_indexed(name, made):
    data = (made / name).read_bytes()
    for share in (0.41, 0.9):
        with pytest.raises(Unusable, match="cut off"):
            decoding.probe(VideoFile.of(data[: int(share * len(data))]))


@needs_ffmpeg
def test_sound_alone_is_no_video_even_with_a_cover(tmp_path):
    cover = helpers.write(tmp_path / "cover.png", helpers.picture(0))
    attached = ["-map", 0, "-map", 1, "-c:v", "png", "-disposition:v", "attached_pic", tmp_path / "covered.mp4"]
    ffmpeg("-f", "lavfi", "-i", "sine=d=1:r=8000", "-i", cover, "-map", 0, tmp_path / "bare.mp4", *attached)
    for name in ("bare.mp4", "covered.mp4"):
        with pytest.raises(Unusable, match="sound and no video"):
            decoding.probe(VideoFile.of((tmp_path / name).read_bytes()))


def packets_of(data):
    with av.open(io.BytesIO(data)) as container:
        return [(one.pos, one.size) for one in container.demux(video=0) if one.size]


def test_damage_costs_the_clips_that_need_it_and_is_never_papered_over():
    frames = np.random.default_rng(0).integers(0, 255, (36, 32, 32, 3), np.uint8)
    mp4 = encoded(frames, g="12", sc_threshold="0")
    mkv = remuxed(mp4, io.BytesIO(), kind="mkv", cluster_time_limit="700").getvalue()
    (in_mp4, size), (in_mkv, _) = packets_of(mp4)[14], packets_of(mkv)[14]
    # The decoder would hide the first behind other frames' pixels. At the second, FFmpeg skips to the next cluster.
    for data, start, stop in ((mp4, in_mp4 + size // 2, in_mp4 + size), (mkv, in_mkv - 3, in_mkv)):
        file = VideoFile.of(data[:start] + bytes(stop - start) + data[stop:])
        with pytest.raises(Unusable, match="damaged"):
            decoding.render(file, (32, 32), fps=16, start=12, frames=12)
        assert np.array_equal(decoding.render(file, (32, 32), fps=16, start=25, frames=5), whole(data)[25:30])
    with pytest.raises(Unusable, match="ends before its clip does"):
        decoding.render(VideoFile.of(mp4), (32, 32), fps=16, start=32, frames=5)


def flat(values, size=(16, 16), form="yuv444p", **tags):
    """A lossless video of one frame, with one value in each plane."""
    file, kind = io.BytesIO(), np.uint16 if "10" in form else np.uint8
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", 16, width=size[0], height=size[1], pix_fmt=form)
        frame = av.VideoFrame(*size, form)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        for plane, value in zip(frame.planes, values, strict=True):
            plane.update(np.full(plane.buffer_size // kind().itemsize, value, kind))
        container.mux([*stream.encode(frame), *stream.encode()])
    return decoding.render(VideoFile.of(file.getvalue()), (8, 8), fps=16)[0, 4, 4]


def test_untagged_video_is_bt709_in_hd_and_bt601_below():
    assert difference(flat((63, 102, 240), (1280, 16)), (255, 0, 0)) < 1
    assert difference(flat((81, 90, 240)), (255, 0, 0)) < 1
    assert difference(flat((81, 90, 240), (1280, 16), colorspace=6), (255, 0, 0)) < 1


def test_a_matrix_that_swscale_refuses_is_not_called_damage():
    assert difference(flat((74, 97, 240), colorspace=10), (255, 0, 0)) < 1
    with pytest.raises(Unusable, match="colour matrix, YCgCo"):
        flat((74, 97, 240), colorspace=8)


def test_ten_bits_are_scaled_and_transparency_is_laid_on_white():
    greys = [flat((value, 512, 512), form="yuv444p10le")[0] for value in (64, 500, 503, 940)]
    assert greys == [0, 127, 128, 255]
    assert difference(flat((16, 128, 128, 64), form="yuva444p"), (191, 191, 191)) < 1


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_is_tone_mapped(transfer, grey, white):
    """ITU-R BT.2408 gives these signals for 26 and 203 nits."""
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    levels = [flat((64 + 876 * one, 512, 512), form="yuv444p10le", **tags) for one in (0, grey, white, 1)]
    assert levels[0].max() == 0
    assert difference(levels[1], [255 * (26 / 203) ** (1 / 2.4)] * 3) < 2
    assert 220 < levels[2].min() <= levels[2].max() < levels[3].min()


def test_a_change_of_size_distorts_nothing():
    file, parts = io.BytesIO(), [moving_square(4, size, step=0) for size in ((48, 48), (192, 96))]
    parts[1][:] = 30
    parts[1][:, 32:64, 80:112] = parts[0][0, 24, 24]
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("mjpeg", 16, width=48, height=48, pix_fmt="yuvj444p")
        for at, frame in enumerate(one for part in parts for one in part):
            packet = av.Packet(helpers.encoded(Image.fromarray(frame), "JPEG", quality=100, subsampling=0))
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, at, at, Fraction(1, 16)
            container.mux(packet)
    assert worst(whole(file.getvalue()), np.concatenate([parts[0]] * 2)) < 3


def test_a_file_cannot_lead_ffmpeg_to_another(tmp_path):
    target = helpers.write(tmp_path / "other.mp4", encoded(moving_square(4)))
    for text in (
        f"ffconcat version 1.0\nfile '{target}'\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n",
    ):
        assert not looks_like_video(text.encode())
        with pytest.raises(Unusable, match="not a video"):
            decoding.probe(VideoFile.of(text.encode()))
        with pytest.raises(Unusable, match="damaged"):
            decoding.probe(VideoFile.of((8 + len(text)).to_bytes(4, "big") + b"free" + text.encode()))


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("MAX_SECONDS", 2, "hours"),
        ("MAX_FILE_BYTES", 100, "GB"),
        ("MAX_FRAME_PIXELS", 1000, r"megapixels \(32 x 32\)"),
        ("MAX_DECODED_PIXELS", 20 * 32 * 32, "too many frames"),
    ],
)
def test_what_is_over_a_limit_is_refused_from_its_header(limit, value, reason, monkeypatch):
    from orchestrator.sources.videos import resampling

    data = encoded(moving_square(40))
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.delattr(resampling, "_Clip" if "DECODED" in limit else "first_frame")
    with pytest.raises(Unusable, match=reason):
        whole(data)


def test_a_clip_too_large_for_memory_is_the_jobs_fault():
    with pytest.raises(JobError, match=r"Lower data\.frames"):
        decoding.render(VideoFile.of(b""), (1920, 1088), fps=16, frames=1025)
