import runpy

import numpy as np
import pytest

from tests import patches
from tests.support import ROOT
from tests.videos import write_video

EXAMPLE = ROOT / "docs" / "examples" / "count_people.py"


def test_the_example_counts_each_crossing_in_its_direction(tmp_path):
    pytest.importorskip("trackers")
    frames = np.zeros((45, 128, 192, 3), np.uint8)
    for number in range(20):
        frames[number, 90 - 4 * number :][:30, 20:50, 0] = 230  # one walks up,
        frames[25 + number, 4 * number :][:30, 140:170, 0] = 230  # another down,
        frames[number, 4 * number :][:30, 80:110, 2] = 230  # and something else crosses too
    model = patches.saved(tmp_path / "m.onnx", names=("person", "car", "dog"))
    count = runpy.run_path(str(EXAMPLE))["count"]
    assert count(model, write_video(tmp_path / "both.mp4", frames), [0, 70, 192, 70]) == (1, 1)
    assert count(model, write_video(tmp_path / "up.mp4", frames[:20]), [0, 70, 192, 70]) == (1, 0)
