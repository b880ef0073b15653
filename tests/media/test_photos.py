import numpy as np
import pytest
from PIL import Image

from nms_onnx import InputError
from nms_onnx.base import limits
from nms_onnx.media.photos import as_pixels, find_photos, read_photo

ORANGE = (250, 120, 10)


def test_exif_rotation_is_applied_to_files_and_to_opened_images(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_photo(tmp_path / "turned.png"), upright)
    with Image.open(tmp_path / "turned.png") as image:
        np.testing.assert_array_equal(as_pixels(image), upright)
        assert image.size == (6, 4)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.jpg", Image.new("L", (5, 3), 90), (90, 90, 90)),
        ("palette.gif", Image.new("RGB", (5, 3), ORANGE).quantize(), ORANGE),
        ("cmyk.jpg", Image.new("RGB", (5, 3), ORANGE).convert("CMYK"), ORANGE),
        ("opaque.png", Image.new("RGBA", (5, 3), (*ORANGE, 255)), ORANGE),
        ("clear.png", Image.new("RGBA", (5, 3), (*ORANGE, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (5, 3), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.new("I;16", (5, 3), 100 * 257), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (5, 3), 100 * 256), (100, 100, 100)),
        ("deep.pgm", Image.new("I;16", (5, 3), 100 * 257), (100, 100, 100)),
        ("bits.bmp", Image.new("1", (5, 3), 1), (255, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = read_photo(tmp_path / name)
    assert (pixels.dtype, pixels.shape) == (np.uint8, (3, 5, 3))
    np.testing.assert_allclose(pixels[1, 2], expected, atol=2)


def test_bad_files_name_their_cause(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "empty.jpg").touch()
    Image.new("F", (4, 4)).save(tmp_path / "float.tif")
    Image.new("L", (4, 4)).save(tmp_path / "program.jpg", "EPS")
    Image.new("1", (limits.MAX_PHOTO_SIDE + 1, 1)).save(tmp_path / "long.png")
    causes = {
        "cut.jpg": "incomplete",
        "empty.jpg": "not a photo",
        "float.tif": "floating-point",
        "program.jpg": "not a photo",
        "long.png": "past the limit",
        "absent.jpg": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_photo(tmp_path / name)


def test_a_small_file_that_claims_a_huge_size_is_refused_unread(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 30000 30000 255\n")
    with pytest.raises(InputError, match="limit"):
        read_photo(tmp_path / "huge.ppm")


@pytest.mark.parametrize(
    "photo",
    [np.zeros((4, 4, 3), np.float32), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4, 3), np.uint8), None, b"bytes"],
)
def test_other_values_are_no_photos(photo):
    with pytest.raises(InputError, match="a photo"):
        as_pixels(photo)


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
