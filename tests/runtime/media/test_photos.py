import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

from nms_onnx import InputError
from nms_onnx.core import limits
from nms_onnx.runtime.media.photos import as_pixels, read_photo
from nms_onnx.runtime.media.sources import find_sources

ORANGE = (250, 120, 10)
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)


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


def deep_png(path, values):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def tiff(path, values, *, order="<", deflate=False, colour=True, extra=2, planar=False):
    """One strip, with tags that Pillow would not write."""
    height, width, bands = values.shape
    strip = values.astype(values.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2 if colour else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: len(strip), 284: 2 if planar else 1}
    tags |= {338: extra} if bands == 4 else {}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(strip))
    path.write_bytes(start + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


WRITERS = {
    "png": deep_png,
    "tiff": lambda path, values: tiff(path, values, colour=values.shape[2] > 1),
    "packed tiff": lambda path, values: tiff(path, values, colour=values.shape[2] > 1, order=">", deflate=True),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("bands", [1, 3, 4])
@pytest.mark.parametrize("writer", WRITERS)
def test_sixteen_bit_files_are_scaled_by_the_bits_that_they_use(tmp_path, writer, bands, bits):
    colours = PIXELS[..., :bands]
    values = np.rint(colours * ((2**bits - 1) / 255)).astype(np.uint16)
    WRITERS[writer](tmp_path / "deep", np.dstack([values, np.full((40, 56, 1), 65535, np.uint16)])[..., :bands])
    np.testing.assert_array_equal(read_photo(tmp_path / "deep"), np.broadcast_to(colours, PIXELS.shape))
    with Image.open(tmp_path / "deep") as image:
        for _ in range(2):
            np.testing.assert_array_equal(as_pixels(image), np.broadcast_to(colours, PIXELS.shape))


def test_deep_grey_with_alpha(tmp_path):
    deep_png(tmp_path / "a.png", np.dstack([PIXELS[..., 0].astype(np.uint16) * 16, np.full((40, 56), 65535)]))
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png"), PIXELS[..., [0, 0, 0]])


def test_a_dark_photo_that_was_widened_to_sixteen_bits_stays_dark(tmp_path):
    deep_png(tmp_path / "night.png", (PIXELS // 20).astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_photo(tmp_path / "night.png"), PIXELS // 20)


@pytest.mark.parametrize("extra", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_infrared_band_is_left_out_whatever_the_file_calls_it(tmp_path, extra, dtype):
    bands = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    bands[:25] = 0  # outside the flight
    tiff(tmp_path / "field.tif", bands.astype(dtype), extra=extra)
    np.testing.assert_array_equal(read_photo(tmp_path / "field.tif"), bands[..., :3])


@pytest.mark.parametrize("options", [{"colour": False}, {"planar": True}])
def test_tiffs_that_cannot_be_read_rightly_are_refused(tmp_path, options):
    tiff(tmp_path / "field.tif", PIXELS.astype(np.uint16), **options)
    with pytest.raises(InputError, match="gdal_translate"):
        read_photo(tmp_path / "field.tif")


@pytest.mark.parametrize("kind", ["cut-out", "padding"])
def test_a_fourth_band_is_treated_alike_in_a_file_an_image_and_an_array(tmp_path, kind):
    bands, expected = np.dstack([PIXELS, np.zeros((40, 56), np.uint8)]), PIXELS.astype(float)
    if kind == "cut-out":
        bands[10, :, 3], bands[11:20, :, 3] = 102, 255
        expected[:10], expected[10], expected[20:] = 255, 0.4 * expected[10] + 153, 255
    Image.fromarray(bands).save(tmp_path / "a.png")
    for photo in (tmp_path / "a.png", Image.fromarray(bands), bands):
        np.testing.assert_allclose(as_pixels(photo), expected, atol=1)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, options):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", **options)
    whole, expected = (tmp_path / "a.jpg").read_bytes(), read_photo(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes(whole[:-2])
    np.testing.assert_array_equal(read_photo(tmp_path / "a.jpg"), expected)
    (tmp_path / "a.jpg").write_bytes(whole[:-60])
    with pytest.raises(InputError, match="incomplete"):
        read_photo(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mistyped", [(0x011A, 2, b"72"), (0x0128, 2, b"in"), (0x8769, 2, b"no"), (0x010F, 11, b"")])
def test_every_orientation_is_applied_beside_a_mistyped_tag(tmp_path, orientation, mistyped):
    def saved(*tags):
        entries = b"".join(struct.pack("<HHI4s", tag, kind, 1 + 2 * (kind == 2), value) for tag, kind, value in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
        Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
        return tmp_path / "a.jpg"

    turn = (0x0112, 3, bytes([orientation]))
    with Image.open(saved(turn)) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_photo(saved(turn, mistyped)), expected)


@pytest.mark.parametrize("name", ["pages.tif", "pages.gif", "pages.png"])
def test_later_pages_are_never_dropped(tmp_path, name):
    first, *later = (Image.new("L", (5, 3), 50 * number) for number in range(4))
    first.save(tmp_path / name, save_all=True, append_images=later)
    with pytest.raises(InputError, match="holds 4 pages"):
        read_photo(tmp_path / name)
    pages = find_sources(tmp_path)
    assert [read_photo(pages[number])[0, 0, 0] for number in (0, 1, 3, 2, 2, 0)] == [0, 50, 150, 100, 100, 0]


def test_previews_are_no_pages(tmp_path):
    full, small = Image.fromarray(PIXELS), Image.new("RGB", (8, 8))
    full.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[small])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "map.tif", new=True) as stream:
        for image, kind in ((full, 0), (small, 1)):
            image.save(stream, "TIFF", tiffinfo={254: kind})
            stream.newFrame()
    assert [read_photo(source).shape for source in find_sources(tmp_path)] == [PIXELS.shape] * 2
