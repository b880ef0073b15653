import numpy as np
import pytest
from PIL import Image

from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import find_sources
from tests.videos import number_of, numbered_frames, write_video


@pytest.mark.parametrize("name", ["clip.mp4", "clip.h264", "clip.mkv", "clip.ts"])
@pytest.mark.parametrize(("count", "expected"), [(3, [10, 30, 50]), (12, range(2, 60, 5)), (500, range(60))])
def test_stills_are_spread_evenly_and_read_in_any_order(tmp_path, name, count, expected):
    stills = find_sources(write_video(tmp_path / name, numbered_frames(60)), count)
    assert [still.name for still in stills] == [f"{name} frame {number}" for number in expected]
    assert [number_of(read_photo(still)) for still in stills] == list(expected)
    for index in np.random.default_rng(0).integers(0, len(stills), 8):
        assert number_of(read_photo(stills[index])) == expected[index]


def test_photos_and_videos_can_be_mixed(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    videos = [write_video(tmp_path / name, numbered_frames(20)) for name in ("b.mp4", "c.mp4")]
    names = [source.name for source in find_sources([tmp_path / "a.png", *videos], 2)]
    assert names == ["a.png", "b.mp4 frame 10", "c.mp4 frame 10"]
