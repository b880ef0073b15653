from pathlib import Path

import pytest
from PIL import Image

from nms_onnx import Detections, InputError
from nms_onnx.runtime.media.listing import list_media
from nms_onnx.runtime.media.photos import find_photos


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4)).save(name, "JPEG")

    return make


def found(paths):
    return [path.as_posix() for path in find_photos(paths)]


def test_linked_folders_are_followed_once_and_never_upwards(make):
    make("set/z/1.jpg", "elsewhere/2.jpg", "beside/3.jpg")
    for link, target in {"set/a": "z", "set/far": "../elsewhere", "elsewhere/back": "../set", "set/up": ".."}.items():
        Path(link).symlink_to(target)
    assert found("set") == ["set/far/2.jpg", "set/z/1.jpg"]


def test_photos_are_known_by_their_content_and_the_rest_are_counted(make):
    make("set/0001", "set/b.jpg_large", "set/raw.dng")
    Path("set/notes.md").write_text("P1 is the first camera")
    Path("set/clip.mp4").touch()
    Detections([], [], []).draw("set/0001").save("set/drawn.jpg")
    listing = list_media("set")
    assert ([path.name for path in listing.photos], listing.videos) == (["0001", "b.jpg_large"], [])
    for count in ("not photos: 2", "drawn by nms-onnx: 1", "include them): 1"):
        assert count in listing.passed_over
    assert found("set/drawn.jpg") == ["set/drawn.jpg"]


def test_a_folder_of_videos_gives_them_but_not_where_photos_are_needed(make):
    Path("clip.mp4").touch()
    assert list_media(".").videos == [Path("clip.mp4")]
    with pytest.raises(InputError, match="is a video"):
        find_photos(".")


def test_patterns_are_expanded_unless_a_file_has_that_name(make):
    make("set/1.jpg", "set/2.png", "set/deep/3.jpg", "set/[1].jpg")
    assert found("set/*.png") == ["set/2.png"]
    assert found("set/**/?.jpg") == ["set/1.jpg", "set/deep/3.jpg"]
    assert found("set/[1].jpg") == ["set/[1].jpg"]
    with pytest.raises(InputError, match="no file matches"):
        find_photos("set/*.bmp")
    with pytest.raises(InputError, match="not as int"):
        find_photos([3])


def test_folders_give_their_photos_sorted_and_once(tmp_path):
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", "trip/c.webp", ".cache/d.jpg", "odd.jpg/e.jpeg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "trip/loop").symlink_to(tmp_path)
    found = find_photos([tmp_path / "b.JPG", str(tmp_path)])
    assert found == [tmp_path / name for name in ("a.png", "b.JPG", "odd.jpg/e.jpeg", "trip/c.webp")]
    assert find_photos(tmp_path / "notes.txt") == [tmp_path / "notes.txt"]


def test_no_photos_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no photos in"):
        find_photos(tmp_path)
    with pytest.raises(InputError, match="typo: No such file"):
        find_photos(tmp_path / "typo")
