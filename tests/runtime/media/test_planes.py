"""A model that takes YUV gets a video decoder's own planes, wherever they are what it takes."""

import pickle

import numpy as np
import pytest

from nms_onnx import Detector
from nms_onnx.reference.frames import unpack, yuv_to_rgb
from nms_onnx.runtime.buffers import Buffer, read_frame
from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.video import FrameConverter
from nms_onnx.spec.settings import Settings
from tests import patches
from tests.videos import av, write_video

PHOTO = patches.photo()


@pytest.mark.parametrize(
    ("options", "stored", "given", "conversions"),
    [
        ({"frame_format": "nv12"}, {}, {}, 0),
        ({"frame_format": "yuyv", "rotate": 270}, {"rotation": 270}, {}, 0),
        ({"frame_format": "i420", "rotate": 90, "frame": "128x192", "padded_rows": True}, {}, {"rotation": 90}, 0),
        ({"frame_format": "nv21", "colour_space": "bt709"}, {}, {"frames": "newest"}, 1),
        ({"frame_format": "nv12", "frame": "96x64"}, {}, {}, 1),
    ],
    ids=str,
)
def test_planes_skip_rgb_where_they_suit(options, stored, given, conversions, tmp_path, monkeypatch):
    is_sideways, calls, to_rgb = "rotation" in stored | given, [], FrameConverter._to_rgb
    monkeypatch.setattr(FrameConverter, "_to_rgb", lambda *arguments: calls.append(1) or to_rgb(*arguments))
    video = write_video(tmp_path / "a.mp4", [np.rot90(PHOTO) if is_sideways else PHOTO], **stored)
    ((frame, found),) = Detector(patches.appended(input="image", **options), threads=1).video(video, **given)
    assert len(calls) == conversions
    np.testing.assert_allclose(found.boxes, patches.true_boxes(192, 128), atol=2.5)
    assert np.abs(pickle.loads(pickle.dumps(frame)).pixels - PHOTO.astype(int)).mean() < 2


@pytest.mark.parametrize(
    ("layout", "matrix", "levels", "space"),
    [("yuv420p", 2, 0, "bt601"), ("yuv444p", 1, 1, "bt709"), ("yuv422p", 5, 2, "jpeg"), ("yuv420p", 1, 2, None)],
)
def test_planes_are_used_only_in_their_own_colour_space(layout, matrix, levels, space, tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "0"}, width=32, height=16, pix_fmt=layout)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, levels
        picture = av.VideoFrame(32, 16, layout)
        for plane, value in zip(picture.planes, (90, 100, 190), strict=True):
            plane.update(bytes([value]) * plane.buffer_size)
        container.mux([*stream.encode(picture), *stream.encode()])
    for name in ("bt601", "bt709", "jpeg"):
        settings = Settings(input="image", frame_format="nv12", colour_space=name)
        (frame,) = Frames(tmp_path / "a.mkv", colour_space=name)
        picture = read_frame(frame, settings, settings.geometry)
        assert isinstance(picture, Buffer) == (name == space)
        if name == space:
            np.testing.assert_allclose(yuv_to_rgb(unpack(picture.data, "nv12") * 1.0, name), frame.pixels, atol=3)
