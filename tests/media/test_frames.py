import contextlib
import functools
import http.server
import io
import sys
import threading

import numpy as np
import pytest

from nms_onnx import InputError
from nms_onnx.media.frames import Frames
from nms_onnx.media.video import label_of
from tests.videos import av, number_of, numbered_frames, write_video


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


def noise(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 32, 48, 3), np.uint8))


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


def test_an_address_is_read_and_its_password_is_never_shown(tmp_path):
    write_video(tmp_path / "a.ts", numbered_frames(5))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://admin:secret@127.0.0.1:{server.server_port}"
        try:
            assert [number_of(frame.pixels) for frame in Frames(f"{address}/a.ts")] == list(range(5))
            with pytest.raises(InputError, match="404") as refusal:
                list(Frames(f"{address}/absent.ts?key=secret"))
        finally:
            server.shutdown()
    assert "secret" not in str(refusal.value)
    assert label_of("rtsp://admin:p@ss/w?rd@camera:554/1?key=2") == "rtsp://camera:554/1"
