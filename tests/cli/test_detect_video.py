import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nms_onnx import Detector, InputError
from nms_onnx.cli.detect_report import Report
from nms_onnx.runtime.media.frames import Frames
from tests import patches, support
from tests.support import ROOT
from tests.videos import NO_LENGTH, av, noise, serving, write_video

CLASSES = [0, 1, 2, 2, 1, 0, 0]
TIMES = [0, 40, 60, 300, 340, 900, 940]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the command changes it
    patches.saved(tmp_path / "m.onnx")
    on_its_side = [np.rot90(patches.photo(classes=[number]), -1) for number in CLASSES]
    write_video(tmp_path / "clip.mp4", on_its_side, milliseconds=TIMES, rotation=90, movflags="faststart")
    return lambda command: support.cli(capsys, *command.split())


def rows(name="out.json"):
    return [(each["frame"], round(1000 * each["time"]), each["category_id"]) for each in json.loads(read(name))]


def read(name):
    return Path(name).read_text()


@pytest.mark.parametrize("options", ["--threads 1", "--threads 2 --batch 3"])
def test_a_video_gives_results_and_a_drawn_video_with_the_same_times(run, options):
    status, out, _ = run(f"detect m.onnx clip.mp4 --json out.json --draw drawn {options}")
    assert (status, out.splitlines()[1].split()[-2:]) == (0, ["7", "0.9"])
    assert rows() == list(zip(range(7), TIMES, CLASSES, strict=True))
    np.testing.assert_allclose(json.loads(read("out.json"))[2]["bbox"], [96, 13, 96, 51], atol=2)
    drawn = list(Frames("drawn/clip.mp4"))
    assert [(round(1000 * frame.time), frame.pixels.shape) for frame in drawn] == [(t, (128, 192, 3)) for t in TIMES]
    np.testing.assert_allclose(drawn[0].pixels[80, 50], [153, 0, 0], atol=8)
    assert drawn[0].pixels[10:24, 20:60].max() > 150  # the caption
    assert "drawn" not in run("detect m.onnx .")[1]


def test_frames_get_ids_of_their_own_after_the_photos(run):
    Image.fromarray(patches.photo(classes=[0])).save("5.png")
    assert [each["image_id"] for each in json.loads(run("detect m.onnx clip.mp4 5.png --json -")[1])] == [*range(5, 13)]


def test_the_video_itself_is_never_replaced(run):
    before = Path("clip.mp4").read_bytes()
    for options in ("--draw .", "--json clip.mp4"):
        assert (run(f"detect m.onnx clip.mp4 {options}")[0], Path("clip.mp4").read_bytes()) == (2, before)


def test_drawings_are_as_private_as_what_they_show(run):
    Image.fromarray(patches.photo()).save("5.png")
    for name in ("5.png", "clip.mp4"):
        Path(name).chmod(0o600)
    run("detect m.onnx clip.mp4 5.png --draw drawn")
    assert [path.stat().st_mode & 0o077 for path in Path("drawn").iterdir()] == [0, 0]


def test_a_damaged_tail_keeps_what_was_done(run):
    Path("clip.mp4").write_bytes(Path("clip.mp4").read_bytes()[:-10])
    status, _, err = run("detect m.onnx clip.mp4 --json out.json --draw drawn --batch 4")
    assert (status, "clip.mp4 is damaged" in err, len(rows()) >= 6) == (2, True, True)
    assert len(list(Frames("drawn/clip.mp4"))) >= 6
    seen = []
    with pytest.raises(InputError, match="damaged"):
        seen.extend(found.classes[0] for _, found in Detector("m.onnx", batch=4).video("clip.mp4"))
    assert seen[:5] == CLASSES[:5]


def test_an_interruption_keeps_what_was_done_and_earlier_files_too(run, monkeypatch):
    def interrupt(self, video, frame, found):
        if frame.number == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Report, "add_frame", interrupt)
    status, out, _ = run("detect m.onnx clip.mp4 --json out.json --draw drawn")
    assert (status, len(rows()), len(list(Frames("drawn/clip.mp4"))), "Wrote out.json" in out) == (130, 3, 3, True)
    before = read("out.json")
    assert run("detect m.onnx clip.mp4 --json out.json --conf 0.5")[0] == 130
    assert (read("out.json"), len(rows("out.unfinished-1.json"))) == (before, 2)
    assert not list(Path().rglob(".*"))


def test_a_damaged_video_replaces_no_complete_results(run):
    write_video(Path("other.mp4"), [patches.photo()])
    run("detect m.onnx clip.mp4 other.mp4 --json out.json --draw drawn")
    before = read("out.json"), Path("drawn/clip.mp4").read_bytes()
    Path("clip.mp4").write_bytes(Path("clip.mp4").read_bytes()[:-10])
    assert run("detect m.onnx clip.mp4 other.mp4 --json out.json --draw drawn --conf 0.5")[0] == 2
    assert (read("out.json"), Path("drawn/clip.mp4").read_bytes()) == before
    assert {path.name for path in Path("drawn").iterdir()} == {"clip.mp4", "clip.unfinished-1.mp4", "other.mp4"}
    assert rows("out.unfinished-1.json")[0] == (0, 0, 0)


@contextmanager
def room_for(size):
    """Writes past this size of a file fail, as they do on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_the_results_so_far(run):
    run("detect m.onnx clip.mp4 --json out.json")
    whole, all_rows = read("out.json"), rows()
    fourth_ends = whole.index(',\n{"image_id": 5')
    for number, (size, kept) in enumerate([(fourth_ends + 50, 4), (fourth_ends + 1, 3), (len(whole) - 1, 6)], 1):
        with room_for(size):
            status, _, err = run("detect m.onnx clip.mp4 --json out.json")
        assert (status, "cannot write out.json" in err, read("out.json")) == (2, True, whole)
        assert rows(f"out.unfinished-{number}.json") == all_rows[:kept]


def test_a_full_disk_keeps_the_drawn_video_so_far(run):
    write_video(Path("long.mp4"), noise(100))
    run("detect m.onnx long.mp4 --draw whole")
    size = Path("whole/long.mp4").stat().st_size
    for room, least in ((size * 2 // 3, 25), (size - 100, 100)):
        with room_for(room):
            status, _, err = run(f"detect m.onnx long.mp4 --draw {room}")
        assert (status, f"cannot write {room}/long.mp4" in err) == (2, True)
        assert len(list(Frames(f"{room}/long.mp4"))) >= least
    with room_for(500):  # less than the header
        assert (run("detect m.onnx long.mp4 --draw none")[0], list(Path("none").iterdir())) == (2, [])


def test_squeezed_footage_is_reported_and_drawn_as_a_player_shows_it(run):
    write_video(Path("narrow.mp4"), [patches.photo(96, 128)], aspect=Fraction(2))
    run("detect m.onnx narrow.mp4 --json out.json --draw drawn")
    np.testing.assert_allclose(json.loads(read("out.json"))[0]["bbox"], [96, 13, 96, 51], atol=2)
    with av.open("drawn/narrow.mp4") as drawn:
        stream = drawn.streams.video[0].codec_context
        assert (stream.width, stream.height, stream.sample_aspect_ratio or 1) == (
            192,
            128,
            1,
        )


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_ends_a_stalled_stream_and_may_be_pressed_again(run):
    video = write_video(Path("a.flv"), [patches.photo()] * 200).read_bytes()
    with serving(NO_LENGTH + video, stalls=True) as host:
        files = [Path(name).absolute() for name in ("m.onnx", "out.json")]
        command = [sys.executable, "-m", "nms_onnx", "detect", files[0], f"http://{host}/", "--json", files[1]]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
            while process.poll() is None and not any('"frame": 190' in read(each) for each in Path().glob(".*")):
                time.sleep(0.02)
            time.sleep(0.3)
            for _ in range(2000):  # far less than the 30 seconds for which it would wait
                if process.poll() is None:
                    process.send_signal(signal.SIGINT)
                    time.sleep(0.005)
            process.kill()
            assert process.stderr.read() == "error: interrupted. No file is left half written.\n"
    assert rows()[-1][0] >= 190


def test_python_gets_frames_with_their_detections(run):
    results = list(Detector("m.onnx", channels="bgr").video("clip.mp4", conf=0.5))
    assert [(frame.number, frame.pixels.shape) for frame, _ in results] == [(n, (128, 192, 3)) for n in range(7)]
    assert [found.classes.tolist() for _, found in results] == [[0], [], [2], [2], [], [0], [0]]
