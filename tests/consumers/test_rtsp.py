"""A real RTSP server on loopback. Tests wait for events, so a busy machine only slows them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from itertools import islice

import pytest

from nms_onnx import Detector, InputError
from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.video import FrameConverter
from scripts.benchmarks.live import serve_camera
from tests import patches
from tests.support import ROOT
from tests.videos import wait_until

RATE = 25


@pytest.fixture
def rtsp():
    if not shutil.which("mediamtx"):
        (pytest.fail if os.environ.get("NMS_ONNX_REQUIRE_ALL") else pytest.skip)("mediamtx is not on PATH")
    with serve_camera(patches.photo(), RATE) as served:
        yield served


def watch(server, **options):
    return closing(Detector(patches.appended(), threads=2).video(server.address, **options))


def count_calls(monkeypatch, name):
    calls, method = [], getattr(FrameConverter, name)
    monkeypatch.setattr(FrameConverter, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


@pytest.mark.parametrize("frames", [None, "all"])
def test_a_slow_loop_gets_the_newest_frame_with_its_true_number_and_time(rtsp, monkeypatch, frames):
    (server, camera), seen = rtsp, []
    decoded, converted = count_calls(monkeypatch, "defer"), count_calls(monkeypatch, "_to_rgb")
    with watch(server, frames=frames) as results:
        newest = 0
        for frame, found in islice(results, 6):
            assert (frame.number >= newest, frame.dropped, len(found)) == (True, frame.number - len(seen), 3)
            seen.append((frame.number, frame.time, camera.number_in(frame.pixels)))
            if len(seen) == 3:
                server.stall(0.4)
            if not frames:
                wait_until(lambda: len(decoded) > seen[-1][0] + 5)
                newest = len(decoded) - 2  # the very last may not have been handed over yet
    numbers, times, truths = zip(*seen, strict=True)
    assert [number - numbers[0] for number in numbers] == [truth - truths[0] for truth in truths]
    assert [each - times[0] for each in times] == pytest.approx(
        [(each - truths[0]) / RATE for each in truths], abs=1e-3
    )
    assert numbers == tuple(range(6)) if frames else len(converted) == 6


def test_it_goes_on_after_a_drop_and_a_restart(rtsp, caplog):
    server, camera = rtsp
    with watch(server) as results:
        last, _ = next(results)
        zero = camera.number_in(last.pixels) / RATE - last.time
        for count, event in enumerate([lambda: camera.unplug(1), lambda: server.restart(1)], 1):
            event()
            while caplog.text.count(f"rtsp://{server.host} is back") < count:
                frame, _ = next(results)
                assert (frame.number > last.number, frame.time > last.time) == (True, True)
                last = frame
            last, _ = next(results)
            assert last.time == pytest.approx(camera.number_in(last.pixels) / RATE - zero, abs=0.9)  # the gap counts
    assert caplog.text.count(f"lost rtsp://{server.host}.") == 2


def test_it_gives_up_in_the_end_and_a_first_connection_is_tried_once(rtsp):
    server, _ = rtsp
    with watch(server, reconnect=0.2) as results:
        next(results)
        server.stop()
        with pytest.raises(InputError, match=r"gave up reconnecting after 0\.2 s: cannot open"):
            list(results)
    with watch(server) as results, pytest.raises(InputError, match=r"^cannot open"):
        next(results)


def read_json(path):
    with suppress(OSError, ValueError):  # it is absent, or is being written
        return json.loads(path.read_text())


def test_detect_writes_as_it_goes_and_ctrl_c_ends_its_wait_for_the_camera(rtsp, tmp_path):
    server, _ = rtsp
    out, model = tmp_path / "out.json", patches.saved(tmp_path / "m.onnx")
    address = f"rtsp://admin:SECRET@{server.host}/camera?pwd=SECRET"
    command = [sys.executable, "-m", "nms_onnx", "detect", model, address, "--json", out, "--draw", tmp_path]
    with subprocess.Popen([*command, "--reconnect", "inf"], stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            wait_until(lambda: len(read_json(out) or []) > 9)
            server.stop()
            said = process.stderr.readline() + process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
        said += process.stderr.read()
    assert f"warning: lost rtsp://{server.host}#1. Trying to reconnect.\n" in said
    assert ("SECRET" in said + out.read_text(), "note: dropped" in said) == (False, True)
    (drawn,) = set(tmp_path.iterdir()) - {out, model}
    assert len(list(Frames(drawn))) >= len({each["frame"] for each in read_json(out)}) > 3
