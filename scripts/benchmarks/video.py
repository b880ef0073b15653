"""Frames a second on a 720p H.264 video, against Ultralytics' `predict(stream=True)`. Both use every core.

    pip install ultralytics av
    python -m scripts.benchmarks.video ZOO

The video pans across the zoo's photos. Each
contender goes through all of it in every round, in a rotating order, and the times include opening the video.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

import nms_onnx
from nms_onnx import Detector
from nms_onnx.core.timing import interleave
from nms_onnx.runtime.media.photos import read_photo
from scripts.benchmarks.harness import ULTRALYTICS_EXPORT, YOLO11N, list_photos, make_parser, print_header, print_row

WIDTH, HEIGHT = 1280, 720
FRAMES_PER_PHOTO, STEP = 15, 4  # pixels of panning for each frame


def write_video(path: Path, photos: list[Path]) -> None:
    margin = FRAMES_PER_PHOTO * STEP
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height = WIDTH, HEIGHT
        for photo in photos:
            scene = np.asarray(Image.fromarray(read_photo(photo)).resize((WIDTH + margin, HEIGHT + margin)))
            for shift in range(0, margin, STEP):
                view = np.ascontiguousarray(scene[shift : shift + HEIGHT, shift : shift + WIDTH])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        container.mux(stream.encode())


def make_calls(zoo: Path) -> dict[str, Callable[[Path], int]]:
    """Each returns how many boxes it found in a video."""
    from ultralytics import YOLO

    peer = YOLO(zoo / ULTRALYTICS_EXPORT, task="detect")

    def ultralytics(video: Path) -> int:
        return sum(len(each.boxes) for each in peer.predict(video, stream=True, device="cpu", verbose=False))

    def ours(**options: str) -> Callable[[Path], int]:
        detector = Detector(nms_onnx.append(zoo / YOLO11N, verify=False, **options))
        return lambda video: sum(len(found) for _, found in detector.video(video))

    return {
        "Ultralytics, its NMS export": ultralytics,
        "`Detector.video`, default options": ours(),
        "`Detector.video`, `--input image`": ours(input="image"),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=6, help=f"each gives {FRAMES_PER_PHOTO} frames")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    calls, photos = make_calls(arguments.zoo), list_photos(arguments.zoo, arguments.photos)
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "pan.mp4")
        write_video(video, photos)
        boxes = {name: call(video) for name, call in calls.items()}  # also warms up
        timings = interleave(calls, [video] * arguments.rounds, warmup=0)
    print_header("yolo11n, 720p H.264", "Frames a second", "Speed", "Boxes found")
    for name, timing in timings.items():
        rate = 1000 * len(photos) * FRAMES_PER_PHOTO / timing.median_ms
        print_row(name, f"{rate:.1f}", f"{timing.ratio:.2f}x", f"{boxes[name]:,}")


if __name__ == "__main__":
    main()
