"""Videos made on the spot."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")

NO_LENGTH = b"HTTP/1.0 200 OK\r\n\r\n"


def write_video(
    path, frames, *, milliseconds=None, rotation=0, mirrored=False, keyframe_every=10, aspect=None, **container_options
):
    """H.264 of RGB `frames`, 25 a second or at the times given. Players turn it anticlockwise by `rotation`.

    `aspect` is a pixel's width over its height.
    """
    with av.open(str(path), "w", options=container_options) as container:
        options = {"crf": "10", "preset": "veryfast", "g": str(keyframe_every), "sc_threshold": "0", "threads": "1"}
        stream = container.add_stream("libx264", 25, options)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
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


def noise(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 32, 48, 3), np.uint8))


@contextmanager
def serving(reply, stalls=False, pause=0):
    """The host and port of a server that sends `reply` to any request, and then hangs up or `stalls`.

    A list of parts is sent with a `pause` in seconds after each.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            with suppress(ConnectionError):  # the reader may leave first
                for part in reply if isinstance(reply, list) else [reply]:
                    self.request.sendall(part)
                    time.sleep(pause)
                if stalls:
                    self.request.recv(1)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def number_of(pixels):
    return round(float(np.mean(pixels)) / 4)
