"""Lag and memory on a live RTSP stream, and what a batch gains on a CPU.

    python -m scripts.benchmarks.live lag MODEL [--frames all]
    python -m scripts.benchmarks.live memory MODEL
    python -m scripts.benchmarks.live batch MODEL PHOTOS

MODEL comes from `nms-onnx append`; for `batch` it needs `--batch free`. The first two need mediamtx on PATH, which they
run on 127.0.0.1. The camera writes each frame's number into its picture, so its age is known whatever the reader says.
"""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np

from nms_onnx import Detector
from nms_onnx.core.timing import interleave
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.media.video import FrameConverter
from scripts.benchmarks.harness import make_parser, print_header, print_row, resident_megabytes

BITS = 9
CYCLE = 2**BITS  # frames, after which the pictures and the numbers in them repeat
KEYFRAME_EVERY = 16
BAR = 16  # rows of pixels that hold the number


class Server:
    """mediamtx, which serves only RTSP over TCP, on a free port of 127.0.0.1."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self.address, self._config = f"rtsp://{self.host}/camera", folder / "mediamtx.yml"
        config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"), False)
        config |= {"rtspAddress": self.host, "rtspTransports": ["tcp"], "paths": {"camera": {}}}
        config["writeQueueSize"] = 8192  # packets; enough to lose none in a stall, so that numbers stay legible
        self._config.write_text(json.dumps(config))

    def start(self) -> None:
        self.process = subprocess.Popen(["mediamtx", self._config], stdout=subprocess.DEVNULL, cwd=self._config.parent)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def stall(self, seconds: float) -> None:
        """Hold every frame back, and then send them all at once, as a congested network does."""
        self.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.process.send_signal(signal.SIGCONT)

    def restart(self, seconds: float) -> None:
        self.stop()
        time.sleep(seconds)
        self.start()


class Camera:
    """Sends H.264 to `address` at `rate` frames a second. Its clock runs on while it cannot send."""

    def __init__(self, address: str, scene: np.ndarray, rate: int) -> None:
        self.address, self.rate, self.started = address, rate, 0.0
        self.is_sending, self.is_off = threading.Event(), threading.Event()
        self._unplugged_until, self._size = 0.0, {"width": scene.shape[1], "height": scene.shape[0]}
        encoder = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = scene.shape[:2]
        encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, rate), Fraction(rate)
        encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(KEYFRAME_EVERY), "threads": "1"}
        self._packets = []
        for number in range(CYCLE):
            picture = np.roll(scene, number % 32, axis=1)
            picture[:BAR] = 255 * (number >> np.arange(scene.shape[1]) * BITS // scene.shape[1] & 1)[:, None]
            self._packets += map(bytes, encoder.encode(av.VideoFrame.from_ndarray(picture)))

    def number_in(self, pixels: np.ndarray) -> int:
        """Return the number of the latest frame so far that showed these pixels."""
        bits = pixels[BAR // 2, (2 * np.arange(BITS) + 1) * pixels.shape[1] // (2 * BITS), 0] > 127
        return self.number_now() - (self.number_now() - int(bits @ 2 ** np.arange(BITS))) % CYCLE

    def number_now(self) -> int:
        return int((time.monotonic() - self.started) * self.rate)

    def unplug(self, seconds: float) -> None:
        self._unplugged_until = time.monotonic() + seconds

    def run(self) -> None:
        self.started = time.monotonic()
        while not self.is_off.wait(max(self._unplugged_until - time.monotonic(), 0.05)):
            with suppress(av.FFmpegError, OSError):  # the server is away
                self._send()

    def _send(self) -> None:
        with av.open(self.address, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
            stream = output.add_mux_stream("h264", self.rate, **self._size)
            number = first = self.number_now() + KEYFRAME_EVERY - self.number_now() % KEYFRAME_EVERY
            while not self.is_off.wait(self.started + number / self.rate - time.monotonic()):
                if time.monotonic() < self._unplugged_until:
                    return
                packet = av.Packet(self._packets[number % CYCLE])
                packet.stream, packet.time_base = stream, Fraction(1, self.rate)
                packet.pts = packet.dts = number - first
                output.mux(packet)
                number += 1
                if number > first + KEYFRAME_EVERY:
                    self.is_sending.set()


@contextmanager
def serve_camera(scene: np.ndarray, rate: int) -> Iterator[tuple[Server, Camera]]:
    """Yield a running server, and a camera that pans across the RGB `scene` [H,W,3] and is already sending to it."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        camera = Camera(server.address, scene, rate)
        thread = threading.Thread(target=camera.run, daemon=True)
        server.start()
        thread.start()
        try:
            if not camera.is_sending.wait(60):
                raise RuntimeError("mediamtx did not accept the camera")
            yield server, camera
        finally:
            camera.is_off.set()
            server.stop()
            thread.join()


def record_times(function: Callable, times: list[tuple[float, float]]) -> Callable:
    """Return `function`, made to add the start and the length of each call to `times`, in seconds."""

    def timed(*arguments: object) -> object:
        started, result = time.monotonic(), function(*arguments)
        times.append((started, time.monotonic() - started))
        return result

    return timed


def measure_lag(model: Path, threads: int, frames: str | None, seconds: float) -> None:
    """Lag ends when the loop has a frame's detections. It starts when the frame is taken, or when it is decoded."""
    detector, runs, decoded = Detector(model, threads=threads), [], []
    detector._detect = record_times(detector._detect, runs)
    FrameConverter.defer = record_times(FrameConverter.defer, decoded)
    print_header("Stream", "Used", "Dropped", "Model, ms", "Lag from the camera", "From the decoder", "Time error, ms")
    with serve_camera(generate_pictures(1, (1280, 720), like_photos=True)[0], 30) as (server, camera):
        events = {
            "steady": lambda: None,
            "stalled for 2 s": partial(server.stall, 2),
            "camera away for 2 s": partial(camera.unplug, 2),
            "server restarted after 2 s": partial(server.restart, 2),
        }
        zero, dropped = None, 0
        with closing(detector.video(server.address, frames=frames)) as results:
            for name, event in events.items():
                timer, rows, end = threading.Timer(1, event), [], time.monotonic() + seconds
                timer.start()
                for frame, _ in results:
                    taken = camera.started + camera.number_in(frame.pixels) / camera.rate
                    zero = zero or taken - frame.time
                    now, error = time.monotonic(), abs(taken - zero - frame.time)
                    rows.append((runs[-1][1], now - taken, now - decoded[frame.number][0], error))
                    if now > end:
                        break
                timer.join()
                run, *lags, errors = 1000 * np.transpose(rows)
                cells = [
                    f"{np.median(lag):.0f} ms, {np.median(lag / run):.1f}x, at worst {max(lag / run):.1f}x"
                    for lag in lags
                ]
                print_row(name, len(rows), frame.dropped - dropped, round(np.median(run)), *cells, round(max(errors)))
                dropped = frame.dropped


def measure_memory(model: Path, threads: int, count: int) -> None:
    """Read the resident memory of `nms-onnx detect` as it goes through `count` frames. This needs Linux."""
    with serve_camera(generate_pictures(1, (640, 360), like_photos=True)[0], 100) as (server, camera):
        command = [sys.executable, "-m", "nms_onnx", "detect", model, server.address, "--threads", str(threads)]
        events = [partial(server.stall, 2), partial(camera.unplug, 1), partial(server.restart, 1)]
        print_header("Frames used", "Frames received", "Memory, MB", text=0)
        with subprocess.Popen([*command, "--json", "-"], stdout=subprocess.PIPE) as process:
            used, last = 0, -1
            for line in process.stdout:
                if line.startswith(b"{") and (number := json.loads(line.rstrip(b",\n"))["frame"]) > last:
                    used, last = used + 1, number
                    if used % (count // 10) == 0:
                        print_row(f"{used:,}", f"{number + 1:,}", f"{resident_megabytes(process.pid):.1f}")
                        if used < count:
                            threading.Thread(target=events[used // (count // 10) % len(events)]).start()
                        else:
                            process.terminate()


def measure_batches(model: Path, threads: int, folder: Path) -> None:
    """Each size goes through the same eight decoded photos, in turns."""
    photos = [np.ascontiguousarray(read_photo(path)) for path in find_photos(folder)[:8]]

    def detect_all(detector: Detector, photos: list[np.ndarray]) -> None:
        for start in range(0, len(photos), detector.batch):
            detector(photos[start : start + detector.batch])

    calls = {str(size): partial(detect_all, Detector(model, threads=threads, batch=size)) for size in (1, 2, 4, 8)}
    print_header("Batch", "CPU ms for each photo", "Speed", text=0)
    for size, timing in interleave(calls, [photos] * 15, warmup=1, clock=time.process_time).items():
        print_row(size, f"{timing.median_ms / len(photos):.1f}", f"{timing.ratio:.2f}x")


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    commands = parser.add_subparsers(required=True)
    lag, memory, batch = (commands.add_parser(name) for name in ("lag", "memory", "batch"))
    for command, measure in ((lag, measure_lag), (memory, measure_memory), (batch, measure_batches)):
        command.add_argument("model", type=Path)
        command.add_argument("--threads", type=int, default=1)
        command.set_defaults(measure=measure)
    lag.add_argument("--frames", choices=["newest", "all"])
    lag.add_argument("--seconds", type=float, default=12, help="for each row")
    memory.add_argument("--count", type=int, default=10_000, help="frames in which the model finds something")
    batch.add_argument("folder", type=Path, metavar="PHOTOS")
    arguments = vars(parser.parse_args())
    arguments.pop("measure")(**arguments)


if __name__ == "__main__":
    main()
