"""Photos given as bytes or as open files."""

import io
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from nms_onnx import Detector, InputError
from nms_onnx.runtime.media.photos import as_pixels
from tests import patches, support

PHOTO = Image.fromarray(patches.photo())
FORMS = [bytes, bytearray, memoryview, io.BytesIO, lambda data: SimpleNamespace(read=io.BytesIO(data).read)]


def encode(kind, **options):
    file = io.BytesIO()
    PHOTO.save(file, kind, **options)
    return file.getvalue()


def test_every_form_gives_what_the_path_gives(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path, detector = tmp_path / "turned.jpg", Detector(patches.appended(), channels="bgr", batch=2)
    path.write_bytes(encode("JPEG", exif=exif)[:-2])
    expected = detector(path).to_dict()
    assert len(expected) == 3
    assert [detector(form(path.read_bytes())).to_dict() for form in FORMS] == [expected] * 5
    assert [found.to_dict() for found in detector([form(path.read_bytes()) for form in FORMS])] == [expected] * 5
    with path.open("rb") as file:
        assert detector(file).draw(file).size == (128, 192)
        assert not file.closed


def outcome(photo):
    try:
        return as_pixels(photo).tobytes()
    except InputError as error:
        return re.sub(r"the data|the file|\S+/photo\b", "it", str(error))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bytes_are_read_or_refused_as_a_path_is(tmp_path):
    refused = [b"", b"P6 40000 2 255\n", b"P6 30000 30000 255\n", b"II*\0", b"%!PS-Adobe-3.0 EPSF-3.0\n"]
    refused.append(encode("TIFF", save_all=True, append_images=[PHOTO]))
    random, damaged = np.random.default_rng(0), []
    for kind in ("JPEG", "PNG", "WEBP", "GIF") * 8:
        data = np.frombuffer(encode(kind), np.uint8).copy()
        data[random.integers(len(data))] = random.integers(256)
        damaged.append(data[: random.integers(2 * len(data))].tobytes())
    for data in refused + damaged:
        (tmp_path / "photo").write_bytes(data)
        expected = outcome(tmp_path / "photo")
        assert [outcome(form(data)) for form in FORMS] == [expected] * 5
        assert isinstance(expected, str) or data not in refused


def test_a_file_must_be_open_for_reading_bytes(tmp_path):
    with (tmp_path / "a").open("wb") as written, (tmp_path / "a").open() as text, (tmp_path / "a").open("rb") as closed:
        closed.close()
        for file in (written, text, closed):
            with pytest.raises(InputError, match='the mode "rb"'):
                Detector(patches.appended())(file)


@pytest.mark.parametrize("task", patches.FIELDS)
def test_to_dict_gives_what_detect_writes(tmp_path, monkeypatch, capsys, task):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the command changes it
    PHOTO.save("7.png")
    model = patches.saved(tmp_path / "m.onnx", task=task)
    written = json.loads(support.cli(capsys, "detect", model, "7.png", "--json", "-").out)
    assert Detector(model)(encode("PNG")).to_dict(image_id=7, file_name="7.png") == written
    assert [each["category_id"] for each in written] == patches.CLASSES
