"""Each frame format through the saved model, `Detector` and `detect`, and what a region saves (docs/camera-frames.md).

    pip install av
    python -m scripts.benchmarks.frame_formats ZOO [formats] [regions]

Times are CPU milliseconds for one frame with yolo11n on one thread. Frames are the zoo's photos, stretched. The model
and `Detector` are given buffers in the model's format. `detect` is given an H.264 video, so its time includes decoding,
and a share of opening the model. A rotated model is given the same upright scenes on their side.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time

import av
import numpy as np

import nms_onnx
from nms_onnx import Detector
from nms_onnx.cli import main as run_cli
from nms_onnx.core.timing import Timing, interleave
from nms_onnx.runtime.preprocessor import make_preprocessor
from scripts.benchmarks.harness import YOLO11N, make_parser, print_header, print_row, read_frames

SIZES = {"720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}
FORMATS = {
    **{name: {"frame_format": name} for name in ("rgb", "nv12", "nv21", "i420", "yuyv", "grey")},
    "nv12, rotated": {"frame_format": "nv12", "rotate": 90},
}
REGIONS = {
    "the whole frame": {},
    "half": {"region": "0,0,0.5,1"},
    "a quarter": {"region": "0.25,0.25,0.75,0.75"},
    "a quarter, as a polygon": {"region": "0.25,0.25 0.75,0.25 0.75,0.75 0.25,0.75"},
    "a sixteenth": {"region": "0.375,0.375,0.625,0.625"},
}
PHOTOS, VIDEO_FRAMES = 4, 40


def write_models(zoo: Path, folder: str, options: dict[str, dict]) -> dict[str, Path]:
    paths = {name: Path(folder, f"{number}.onnx") for number, name in enumerate(options)}
    for name, path in paths.items():
        nms_onnx.append(zoo / YOLO11N, path, input="image", verify=False, **options[name])
    return paths


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(path, "w") as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=width, height=height)
        for number in range(VIDEO_FRAMES):
            scene = np.roll(frames[number * len(frames) // VIDEO_FRAMES], 4 * number, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene)))
        container.mux(stream.encode())


def make_calls(model: Path, frames: list[np.ndarray]) -> tuple[Callable, Callable]:
    """The saved model alone, and a Detector. Each takes a round's number."""
    detector = Detector(model, threads=1)
    preprocessor = make_preprocessor(detector.record, model)
    buffers = [preprocessor.prepare(frame)[0] for frame in frames]
    return (
        lambda number: detector.session.run(None, {"image": buffers[number % len(buffers)]}),
        lambda number: detector(buffers[number % len(buffers)][0]),
    )


def call_detect(model: Path) -> Callable[[Path], None]:
    def detect(video: Path) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                run_cli(["detect", str(model), str(video), "--threads", "1"])
            except SystemExit as stop:
                if stop.code:
                    raise

    return detect


def show(timing: Timing, frames: int = 1) -> str:
    return f"{timing.median_ms / frames:.1f} ({timing.ratio:.2f}x)"


def time_formats(zoo: Path, folder: str, rounds: int) -> None:
    models, video = write_models(zoo, folder, FORMATS), Path(folder, "video.mp4")
    print_header("Frame", "Format", "Saved model", "`Detector`", "`detect`", text=2)
    for label, size in SIZES.items():
        frames = read_frames(zoo, size, PHOTOS)
        calls = {name: make_calls(path, frames) for name, path in models.items()}
        saved, wrapped = (
            interleave({name: pair[way] for name, pair in calls.items()}, range(rounds), clock=process_time)
            for way in (0, 1)
        )
        write_video(video, frames)
        commands = {name: call_detect(path) for name, path in models.items()}
        command = interleave(commands, [video] * len(commands), warmup=0, clock=process_time)
        for name in models:
            print_row(label, name, show(saved[name]), show(wrapped[name]), show(command[name], VIDEO_FRAMES))


def time_regions(zoo: Path, folder: str, rounds: int) -> None:
    names, frames = ("rgb", "nv12"), read_frames(zoo, SIZES["1080p"], PHOTOS)
    options = {f"{name} {key}": FORMATS[name] | region for name in names for key, region in REGIONS.items()}
    calls = {key: make_calls(path, frames)[0] for key, path in write_models(zoo, folder, options).items()}
    timings = interleave(calls, range(rounds), clock=process_time)
    print_header("Region of a 1080p frame", *names)
    for key in REGIONS:
        print_row(key, *(show(timings[f"{name} {key}"]) for name in names))


def main() -> None:
    parts = {"formats": time_formats, "regions": time_regions}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--rounds", type=int, default=42)
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](arguments.zoo, folder, arguments.rounds)


if __name__ == "__main__":
    main()
