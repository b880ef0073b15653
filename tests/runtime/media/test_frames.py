import contextlib
import io
import re
import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from nms_onnx import InputError
from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.sources import find_sources
from tests.videos import NO_LENGTH, av, noise, number_of, numbered_frames, serving, write_video


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.mov", "a.flv", "12:30.mp4"])
def test_frames_come_in_order_each_with_its_own_time(tmp_path, monkeypatch, name):
    times = [0, 40, 80, 100, 500, 520, 1700, 1740]
    write_video(tmp_path / name, numbered_frames(8), milliseconds=[3000 + time for time in times])
    monkeypatch.chdir(tmp_path)
    frames = list(Frames(name))
    assert [(frame.number, number_of(frame.pixels)) for frame in frames] == [(number, number) for number in range(8)]
    assert [round(1000 * frame.time) for frame in frames] == times


def test_a_stream_without_times_or_a_name_that_tells_is_counted_at_its_rate(tmp_path):
    write_video(tmp_path / "a.h264", numbered_frames(4)).rename(tmp_path / "camera.dat")
    assert [frame.time for frame in Frames(tmp_path / "camera.dat")] == [0, 0.04, 0.08, 0.12]


def test_times_go_on_where_recordings_were_joined(tmp_path):
    part = write_video(tmp_path / "a.ts", numbered_frames(5)).read_bytes()
    times = []
    with contextlib.suppress(InputError):  # the seam may count as damage
        times.extend(frame.time for frame in Frames(io.BytesIO(part * 2)))
    np.testing.assert_allclose(times, np.arange(10) / 25)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_are_turned_as_a_player_turns_them(tmp_path, rotation, mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 200
    (frame,) = Frames(write_video(tmp_path / "a.mp4", [stored], rotation=rotation, mirrored=mirrored))
    expected = np.rot90(stored, rotation // 90)
    np.testing.assert_array_equal(frame.pixels > 100, (expected[:, ::-1] if mirrored else expected) > 100)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_damaged_tail_is_reported_after_the_frames_before_it(tmp_path, name, options):
    whole = write_video(tmp_path / name, noise(80), **options).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    numbers = []
    with pytest.raises(InputError, match="frames that could be read were used"):
        numbers.extend(frame.number for frame in Frames(tmp_path / name))
    assert 30 < len(numbers) < 60


def test_a_stream_that_was_joined_between_keyframes_is_no_damage(tmp_path):
    whole = write_video(tmp_path / "a.ts", numbered_frames(60), keyframe_every=50).read_bytes()
    (tmp_path / "a.ts").write_bytes(whole[188 * 12 :])
    assert [number_of(frame.pixels) for frame in Frames(tmp_path / "a.ts")] == list(range(50, 60))


@pytest.mark.parametrize(
    ("pixel_format", "full_range"), [("yuv420p", False), ("yuv420p", True), ("yuv420p10le", False)]
)
def test_colours_follow_the_videos_own_standard(tmp_path, pixel_format, full_range):
    green = av.VideoFrame.from_ndarray(np.full((32, 48, 3), (30, 200, 60), np.uint8))
    frame = green.reformat(format=pixel_format, dst_colorspace="ITU709", dst_color_range=1 + full_range)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=48, height=32, pix_fmt=pixel_format)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    (read,) = Frames(tmp_path / "a.mkv")
    np.testing.assert_allclose(read.pixels[9, 9], (30, 200, 60), atol=4)


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv"])
def test_a_longer_sound_track_is_no_damage(tmp_path, name):
    with av.open(tmp_path / name, "w") as container:
        picture, sound = container.add_stream("mpeg4", 25), container.add_stream("pcm_s16le", 8000, layout="mono")
        container.mux([*picture.encode(av.VideoFrame.from_ndarray(noise(1)[0])), *picture.encode()])
        for start in range(0, 40_000, 1000):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, start
            container.mux(sound.encode(silence))
    assert len(list(Frames(tmp_path / name))) == 1


def test_bad_videos_name_their_cause(tmp_path, monkeypatch):
    (tmp_path / "cut.mp4").write_bytes(write_video(tmp_path / "a.mp4", noise(20)).read_bytes()[:9000])
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W40000 H16 F25:1\nFRAME\n")
    for name, cause in {"cut.mp4": "lacks its index", "absent.mp4": "No such file", "huge.y4m": "limit"}.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            list(Frames(tmp_path / name))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"nms-onnx\[video\]"):
        list(Frames(tmp_path / "a.mp4"))


B_FRAMES = {"libx264": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}, "mpeg4": {"bf": "2"}}


def encode(frames, container_format, codec="libx264", *, streamed=False, sound=False, restamp=False):
    """The bytes of a video at 25 frames a second. `restamp` gives times in decoding order, as a copy of an AVI has."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if streamed else file, "w", container_format) as container:
        stream = container.add_stream(codec, 25, dict(B_FRAMES.get(codec, {})))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        track = container.add_stream("pcm_s16le", 8000, layout="mono") if sound else None
        packets = [packet for pixels in frames for packet in stream.encode(av.VideoFrame.from_ndarray(pixels))]
        for number, packet in enumerate([*packets, *stream.encode()]):
            if restamp:
                packet.pts = packet.dts = number
            container.mux(packet)
            if track:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.int16), "s16", "mono")
                silence.sample_rate, silence.pts = 8000, 320 * number
                container.mux(track.encode(silence))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["avi", "asf", "mp4", "matroska", "mpegts"])
def test_b_frames_without_display_times_are_no_restarts(kind):
    video = encode(numbered_frames(30), kind, restamp=kind not in ("avi", "asf"))
    frames = list(Frames(io.BytesIO(video)))
    assert [number_of(frame.pixels) for frame in frames] == list(range(30))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(30) / 25)


def test_an_avi_keeps_the_gaps_between_its_frames(tmp_path):
    times = [40 * number + 1000 * (number >= 10) for number in range(30)]
    frames = Frames(write_video(tmp_path / "a.avi", numbered_frames(30), milliseconds=times))
    assert [round(1000 * frame.time) for frame in frames] == times


@pytest.mark.parametrize(
    ("aspect", "rotation", "shape"), [(2, 0, (32, 96)), (Fraction(2, 3), 0, (48, 48)), (2, 90, (96, 32))]
)
def test_pixels_are_made_square_in_frames_and_stills(tmp_path, aspect, rotation, shape):
    path = write_video(tmp_path / "a.mp4", numbered_frames(2), aspect=Fraction(aspect), rotation=rotation)
    pictures = [frame.pixels for frame in Frames(path)] + [still.read() for still in find_sources(path)]
    assert [picture.shape[:2] for picture in pictures] == [shape] * 4


def test_the_shape_of_pixels_may_change_with_the_size(tmp_path):
    first = write_video(tmp_path / "a.h264", numbered_frames(12), aspect=Fraction(2)).read_bytes()
    second = write_video(tmp_path / "b.h264", [np.zeros((32, 96, 3), np.uint8)] * 12, aspect=Fraction(1)).read_bytes()
    assert [frame.pixels.shape for frame in Frames(io.BytesIO(first + second))] == [(32, 96, 3)] * 24


@pytest.mark.parametrize(("codec", "sound"), [("mjpeg", False), ("mpeg4", True), ("libx264", True)])
def test_an_avi_is_damaged_if_it_lacks_any_frame_but_not_if_it_lacks_only_its_index(codec, sound):
    whole = encode(noise(40), "avi", codec, sound=sound)
    index = whole.rindex(b"idx1")
    starts = [match.start() for match in re.finditer(b"00dc", whole[:index])]
    for cut in (starts[-30], starts[-5], starts[-1]):
        with pytest.raises(InputError, match="breaks off"):
            list(Frames(io.BytesIO(whole[:cut])))
    assert len(list(Frames(io.BytesIO(whole[:index])))) == 40


@pytest.mark.parametrize(("kind", "codec"), [("mpegts", "libx264"), ("avi", "mpeg4"), ("mpjpeg", "mjpeg")])
def test_a_stream_with_no_length_ends_when_its_server_hangs_up(kind, codec):
    whole = encode(noise(20), kind, codec, streamed=True)
    with serving(NO_LENGTH + whole) as host:
        assert len(list(Frames(f"http://{host}/"))) == 20
    promise = f"HTTP/1.0 200 OK\r\nContent-Length: {len(whole) + 999}\r\n\r\n".encode()
    with serving(promise + whole) as host, pytest.raises(InputError, match="breaks off"):
        list(Frames(f"http://{host}/"))


def test_a_silent_address_is_given_up(monkeypatch):
    monkeypatch.setattr("nms_onnx.runtime.media.frames.PATIENCE", 0.05)
    with serving(NO_LENGTH, stalls=True) as host, pytest.raises(InputError, match="sent no frame for"):
        list(Frames(f"http://{host}/"))


def write_planes(path, values, matrix, full_range=False):
    frame = av.VideoFrame.from_ndarray(np.uint8(values)[:, None, None].repeat(32, 1).repeat(48, 2), "yuv444p")
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=48, height=32, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(("planes", "full_range"), [((120, 208, 108), True), ((119, 197, 111), False)])
def test_ycgco_is_read(tmp_path, planes, full_range):
    """For RGB 20, 200, 60: Y = (R + 2G + B) / 4, Cg = (2G - R - B) / 4 + 128 and Co = (R - B) / 2 + 128."""
    path = write_planes(tmp_path / "a.mp4", planes, 8, full_range)
    (frame,), (still,) = Frames(path), find_sources(path)
    np.testing.assert_allclose([frame.pixels[9, 9], still.read()[9, 9]], [(20, 200, 60)] * 2, atol=1)


def test_every_colour_matrix_is_read_or_named(tmp_path):
    refusals = {}
    for matrix in range(1, 15):
        try:
            (frame,) = Frames(write_planes(tmp_path / "a.mp4", (126, 128, 128), matrix))
            np.testing.assert_allclose(frame.pixels, 128, atol=1)
        except InputError as error:
            refusals[matrix] = str(error)
    assert (list(refusals), "the ICtCp matrix" in refusals[14]) == ([10, 11, 12, 13, 14], True)


def test_drawing_on_a_frame_does_not_change_the_next(tmp_path):
    with av.open(tmp_path / "a.mov", "w") as container:  # this codec stores only what changed
        stream = container.add_stream("qtrle", 25, width=48, height=32, pix_fmt="rgb24")
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise(1)[0])))
    for frame in Frames(tmp_path / "a.mov"):
        np.testing.assert_array_equal(frame.pixels, noise(1)[0])
        frame.pixels[:] = 0
