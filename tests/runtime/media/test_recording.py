"""Drawn videos of live sources, whose times are uneven and which end with Ctrl-C."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from fractions import Fraction

import numpy as np
import pytest

from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.recording import Recording
from tests.support import ROOT
from tests.videos import noise


@contextmanager
def record(path):
    with path.open("wb") as file:
        recording = Recording(file)
        yield recording
        recording.finish()


def test_uneven_times_lose_no_frame(tmp_path):
    for seed in range(15):
        times = np.random.default_rng(seed).choice([0.04, 0.2, 40], 8).cumsum()
        with record(tmp_path / "a.mp4") as recording:
            for time in times.tolist():
                recording.add(noise(1)[0], time, Fraction(25))
        assert [frame.time for frame in Frames(tmp_path / "a.mp4")] == pytest.approx(times - times[0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_ctrl_c_at_any_moment_loses_no_frame(tmp_path):
    """In a process of its own, since a signal can kill a worker that has run the other runtimes' tests."""
    code = "import pathlib, sys; from tests.runtime.media.test_recording import interrupt_recordings; "
    code += "interrupt_recordings(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)


def interrupt_recordings(tmp_path):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    picture = np.tile(noise(1)[0], (4, 4, 1))
    for delay in np.linspace(0.001, 0.01, 12):
        with record(tmp_path / "a.mp4") as recording, suppress(KeyboardInterrupt):
            while True:
                recording.add(picture, recording.added / 25, Fraction(25))
                if recording.added == 8:
                    signal.setitimer(signal.ITIMER_REAL, delay)
        times = [frame.time for frame in Frames(tmp_path / "a.mp4")]
        assert (len(times) >= recording.added, times) == (True, pytest.approx(np.arange(len(times)) / 25))
