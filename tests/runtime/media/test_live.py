"""Live sources, with HTTP servers and made-up clocks. tests/consumers/test_rtsp.py has a real RTSP server."""

import io
import json
import os
import random
import subprocess
import sys
import threading
from contextlib import closing
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from nms_onnx import Detector, InputError
from nms_onnx.cli.detect_report import Report
from nms_onnx.core.background import take_newest
from nms_onnx.runtime.media import live
from nms_onnx.runtime.media.frames import Frames
from tests import patches, support
from tests.runtime.media.test_frames import encode
from tests.videos import NO_LENGTH, noise, number_of, numbered_frames, serving, wait_until, write_video


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the command changes it
    patches.saved(tmp_path / "m.onnx")
    Image.fromarray(patches.photo()).save("1.png")
    write_video(Path("clip.mp4"), [patches.photo()] * 8)
    return lambda command: support.cli(capsys, "detect", "m.onnx", *command.split())


@pytest.mark.parametrize("seed", range(10))
def test_the_newest_items_come_in_order_and_then_the_error(seed):
    chance, made = random.Random(seed), []
    size, turns = chance.randint(1, 4), threading.Semaphore()

    def items():
        for number in range(40):
            turns.acquire()
            yield number
            made.append(number)
        raise InputError("broken")

    with pytest.raises(InputError, match="broken"):
        expected = [0]
        for batch in take_newest(items(), size, lambda item: 0):
            assert batch == expected
            turns.release(step := chance.randint(1, 6))
            expected = list(range(batch[-1] + 1, min(batch[-1] + step, 39) + 1))[-size:]
            wait_until(lambda wanted=expected: not wanted or wanted[-1] in made)
    assert batch[-1] == 39


def test_a_late_item_waits_for_the_rest_of_its_backlog(monkeypatch):
    monkeypatch.setattr("nms_onnx.core.background._LONGEST_HOLD", 60)
    asked = threading.Semaphore(0)

    def items():
        for number in range(5):
            yield number
            asked.acquire()

    def hold(number):
        asked.release()
        return 60 if number < 4 else 0

    assert list(take_newest(items(), 1, hold)) == [[4]]


def arrivals_of(monkeypatch, arrives):
    """A stream of 25 frames a second, whose frame at each time comes when `arrives` says."""
    now = [100.0]
    monkeypatch.setattr(live, "monotonic", lambda: now[0])

    def packets():
        for number in count():
            now[0] = 100 + arrives(number / 25)
            yield SimpleNamespace(dts=number, time_base=Fraction(1, 25))

    return live.Arrivals(packets(), 0, has_timestamps=True)


@pytest.mark.parametrize(("speed", "is_live"), [(0.98, True), (1.05, True), (1.5, False), (1000, False)])
def test_a_file_is_known_by_its_pace(monkeypatch, speed, is_live):
    assert arrivals_of(monkeypatch, lambda time: max(time / speed - 3, 0)).catch_up() == is_live


def test_frames_are_due_when_they_were_taken_whatever_held_them_up(monkeypatch):
    arrivals = arrivals_of(monkeypatch, lambda time: 2 if time < 2 else 6 if 5 < time < 6 else time)
    assert arrivals.catch_up()
    dues = [(packet.dts, arrivals.due) for packet in islice(arrivals, 200)]
    assert dues == [(number, pytest.approx(100 + number / 25, abs=0.03)) for number in range(200)]


def test_a_delay_that_stays_is_written_off(monkeypatch):
    arrivals = arrivals_of(monkeypatch, lambda time: time + (time > 1))
    late = [live.monotonic() - arrivals.due for _ in islice(arrivals, 250)]
    assert (late[30] > 0.8, late[-1] < 0.04) == (True, True)


def test_pauses_grow_and_start_again_and_times_span_the_gap(monkeypatch):
    pauses, said = [], []
    monkeypatch.setattr(live, "monotonic", lambda: 1 + sum(pauses))
    connections = iter([[10, 11], *[[]] * 5, [30, 31]])

    def connect():
        yield from (live.DecodedFrame(time, None, due) for time, due in enumerate(next(connections, [])))
        raise InputError("no camera.")

    frames = live.reconnect_after_drops(
        connect(), connect, 20, "it", said.append, SimpleNamespace(wait=pauses.append, is_set=bool)
    )
    assert [frame.time for frame in islice(frames, 4)] == [0, 1, 20, 21]
    with pytest.raises(InputError, match="gave up reconnecting after 20 s: no camera"):
        next(frames)
    assert pauses == [0.5, 1, 2, 4, 5, 5, 0.5, 1, 2, 4, 5, 5, 2.5]
    assert [text.split()[0] for text in said] == ["lost", "it", "lost"]


@pytest.mark.parametrize("stated", [False, True])
def test_a_file_over_http_keeps_every_frame_and_is_read_once(stated):
    video = encode(noise(1200), "mpegts", "mpeg4")  # longer than what is read ahead to tell
    head = f"HTTP/1.0 200 OK\r\nContent-Length: {len(video)}\r\n\r\n".encode() if stated else NO_LENGTH
    with serving(head + video) as host:
        assert [frame.number for frame in islice(Frames(f"http://{host}/"), 1300)] == list(range(1200))
        with pytest.raises(InputError, match="reconnect is for live sources"):
            list(Frames(f"http://{host}/", reconnect=5))


def test_a_silent_motion_jpeg_camera_is_tried_again_and_left_alone_afterwards(monkeypatch, caplog):
    monkeypatch.setattr("nms_onnx.runtime.media.frames.PATIENCE", 3)
    whole = encode(numbered_frames(20), "mpjpeg", "mjpeg", streamed=True)
    parts, before = [b"--ffmpeg" + part for part in whole.split(b"--ffmpeg")[1:-1]], set(threading.enumerate())
    with serving([NO_LENGTH, *parts], stalls=True, pause=0.1) as host:
        frames = Frames(f"http://{host}/")
        with closing(iter(frames)) as each:
            last = next(frame for frame in each if frame.number == 19)
            assert (frames.is_live, number_of(last.pixels), last.time > 0.8) == (True, 19, True)  # not 19 / 25
            again = next(each)
            assert (again.number - 20, again.time > last.time + 3) == (number_of(again.pixels), True)
        assert "is back" in caplog.text
    wait_until(lambda: not any("collect" in thread.name for thread in set(threading.enumerate()) - before))


def test_a_file_can_be_played_as_a_camera(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(12))
    results = Detector(patches.appended(), batch=2).video(io.BytesIO(path.read_bytes()), frames="newest")
    frames = [next(results)[0]]
    wait_until(lambda: not any("collect" in thread.name for thread in threading.enumerate()))
    frames += [frame for frame, _ in results]
    assert [(frame.number, frame.time, number_of(frame.pixels)) for frame in frames[-2:]] == [
        (10, 0.4, 10),
        (11, 0.44, 11),
    ]
    assert (len(frames) <= 4, frames[-1].dropped) == (True, 12 - len(frames))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("1.png --frames all", "these are all photos"),
        ("clip.mp4 --frames some", "--frames cannot be 'some'"),
        ("clip.mp4 --reconnect 5", "these are all files"),
    ],
)
def test_options_without_effect_are_refused(run, command, cause):
    status, _, err = run(f"{command} --json out.json")
    assert (status, cause in err, Path("out.json").exists()) == (2, True, False)


def test_python_refuses_them_too(run):
    bad = [{"frames": "newest"}, {"frames": True}, *({"reconnect": value} for value in (5, -1, float("nan"), "5"))]
    for options in bad:
        with pytest.raises(InputError, match=f"^{next(iter(options))}"):
            list(Detector("m.onnx").video("1.png", **options))


def last_frame(name):
    return max((each["frame"] for each in json.loads(Path(name).read_text())), default=None)


@pytest.mark.parametrize(("earlier", "growing"), [(False, "out.json"), (True, "out.live-1.json")])
def test_live_results_are_valid_json_after_every_frame(run, monkeypatch, earlier, growing):
    if earlier:
        run("1.png --json out.json")
    before, seen = earlier and Path("out.json").read_text(), []

    def look(self, video, frame, found):
        seen.append(last_frame(growing) == (frame.number if len(found) else None))
        assert not earlier or Path("out.json").read_text() == before

    monkeypatch.setattr(Report, "add_frame", look)
    for options, last in (("--conf 0.99", None), ("", 7)):
        status, _, err = run(f"clip.mp4 --frames newest --json out.json {options}")
        assert (status, growing in err, set(seen), last_frame("out.json")) == (0, True, {True}, last)
        assert [path.name for path in Path().iterdir() if path.suffix in (".json", ".partial")] == ["out.json"]
        before = Path("out.json").read_text() if earlier else Path("out.json").write_text("")


def detect_apart(setup, command):
    """The exit status in a process of its own, since `setup` changes what holds for every thread and library in it."""
    code = f"import resource, signal, sys; from nms_onnx.cli import main\n{setup}\nmain(sys.argv[1:])"
    arguments = [sys.executable, "-B", "-X", "faulthandler", "-c", code, "detect", "m.onnx", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(support.ROOT)})
    print(done.stderr)
    return done.returncode


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files, and sends SIGINT")
def test_live_results_survive_a_full_disk_and_ctrl_c_and_replace_nothing(run):
    run("clip.mp4 --json out.json")
    whole = Path("out.json").read_text()
    write_video(Path("again.mp4"), [patches.photo()])
    full_disk = "resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))"  # one frame's lines fit, and two do not
    assert detect_apart(full_disk, "clip.mp4 again.mp4 --frames newest --json out.json") == 2
    ctrl_c = "from nms_onnx.cli.detect_report import Report\n"
    ctrl_c += "Report.add_frame = lambda *_: signal.raise_signal(signal.SIGINT)"
    assert detect_apart(ctrl_c, "clip.mp4 --frames newest --json out.json") == 130
    kept = {path.name: len(json.loads(path.read_text())) for path in Path().glob("*.json")}
    assert kept == {"out.json": 24, "out.unfinished-1.json": 3, "out.unfinished-2.json": 3}
    assert Path("out.json").read_text() == whole


def test_printed_lines_end_as_soon_as_they_are_written(run, monkeypatch, capsys):
    printed = []
    monkeypatch.setattr(Report, "add_frame", lambda *_: printed.append(capsys.readouterr().out))
    rest = run("clip.mp4 --frames newest --json -").out
    assert {text[-2:] for text in printed} == {"}\n"}
    assert json.loads("".join(printed) + rest)[-1]["frame"] == 7
