"""Videos made on the spot."""

from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")


def write_video(path, frames, *, milliseconds=None, rotation=0, mirrored=False, keyframe_every=10, **container_options):
    """H.264 of RGB `frames`, 25 a second or at the times given. Players turn it anticlockwise by `rotation`."""
    with av.open(str(path), "w", options=container_options) as container:
        options = {"crf": "10", "preset": "veryfast", "g": str(keyframe_every), "sc_threshold": "0", "threads": "1"}
        stream = container.add_stream("libx264", 25, options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = 40 * number if milliseconds is None else milliseconds[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbered_frames(count):
    """Frames whose grey level tells their number."""
    return [np.full((32, 48, 3), 4 * number, np.uint8) for number in range(count)]


def number_of(pixels):
    return round(float(np.mean(pixels)) / 4)
