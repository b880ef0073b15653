"""Damaged photos and videos are read or refused, and never raise anything else. NMS_ONNX_FUZZ multiplies the rounds."""

import io
import os
import random

import numpy as np
import pytest
from PIL import Image

from nms_onnx import InputError
from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import find_sources
from tests.runtime.media.test_photos import PIXELS, deep_png, tiff
from tests.videos import numbered_frames, write_video

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

ROUNDS = 30 * int(os.environ.get("NMS_ONNX_FUZZ", "1"))


def pages(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    first, second = Image.fromarray(PIXELS[:8, :8]), Image.fromarray(PIXELS[8:16, :8])
    first.save(path, exif=exif, **({} if path.suffix == ".jpg" else {"save_all": True, "append_images": [second]}))


def video(path):
    write_video(path, numbered_frames(12), rotation=90, keyframe_every=4)


SAMPLES = {
    "deep.png": lambda path: deep_png(path, PIXELS[:8, :8].astype(np.uint16) * 4),
    "bands.tif": lambda path: tiff(path, np.dstack([PIXELS, PIXELS[..., 0]])[:4, :4].astype(np.uint16), extra=1),
    **dict.fromkeys(["pages.tif", "pages.gif", "pages.png", "pages.webp", "turned.jpg"], pages),
    **dict.fromkeys(["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"], video),
}


def damaged(whole, chance):
    data = io.BytesIO(whole)
    for _ in range(chance.choice([0, 0, 1, 1, 2, 6])):
        data.seek(chance.randrange(len(whole)))
        data.write(chance.choice([b"\0", b"\xff", b"\x7f\xff", chance.randbytes(1)]))
    return data.getvalue()[: chance.choice([None, None, None, chance.randrange(len(whole))])]


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files_are_read_or_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)  # a damaged size would only make this slow
    path, chance = tmp_path / name, random.Random(name)
    SAMPLES[name](path)
    whole, read, refused = path.read_bytes(), 0, 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(whole, chance))
        for pictures in ((frame.pixels for frame in Frames(path)), sampled(path)):
            try:
                assert all(each.dtype == np.uint8 and each.shape[2] == 3 and each.size for each in pictures)
                read += 1
            except InputError:
                refused += 1
    assert read >= ROUNDS // 6 and refused


def sampled(path):
    yield from map(read_photo, find_sources(path, 3))
