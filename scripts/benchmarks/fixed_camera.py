"""The speed and agreement of `--fixed-camera` on the zoo's videos, in CPU time on one thread (docs/fixed-camera.md).

python -m scripts.benchmarks.fixed_camera ZOO [videos] [extremes] [tiles] [peers]

The last part needs `pip install ultralytics`.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nms_onnx import Detector, append
from nms_onnx.evaluation.clips import ClipGain, compare_on_clip, run_in_turns
from nms_onnx.runtime.media.frames import Frames
from scripts.benchmarks.harness import ULTRALYTICS_EXPORT, YOLO11N, make_parser, print_header, print_row, read_frames
from scripts.benchmarks.peers import export_at_640x384, open_ultralytics

_PEER_FRAMES = 400
_EXTREME_FRAMES = 29  # after the first, and before the refresh


def print_gain(name: str, gain: ClipGain) -> None:
    counts = (gain.sure, gain.own_sure, gain.found, gain.own_found)
    shares = [f"{same / total:.1%} of {total:,}" if total else "none" for total, same in counts]
    print_row(name, gain.frames, f"{gain.whole_ms:.1f}", f"{gain.ms:.1f}", f"{gain.whole_ms / gain.ms:.2f}x", *shares)


def make_extremes(zoo: Path) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Clips of 1280x720 frames in which nothing changes, or everything."""
    photos, steps = read_frames(zoo, (1280, 720), _EXTREME_FRAMES + 1), range(_EXTREME_FRAMES + 1)
    wide = read_frames(zoo, (1600, 720), 1)[0]
    yield "unchanged", [photos[0]] * len(steps)
    yield "moving camera", [wide[:, 10 * step : 10 * step + 1280].copy() for step in steps]
    yield "cuts", photos
    yield "lights on and off", [photos[0] // (1 + step % 2) for step in steps]


def make_large_clip(zoo: Path) -> Iterator[np.ndarray]:
    """Thirty 4K frames of a still photo, in one part of which a video plays."""
    still = read_frames(zoo, (3840, 2160), 1)[0]
    for frame in islice(Frames(zoo / "videos/square.mp4"), 30):
        height, width = frame.pixels.shape[:2]
        still[1000 : 1000 + height, 1500 : 1500 + width] = frame.pixels
        yield still.copy()


def open_both(zoo: Path, **options: Any) -> list[Detector]:
    """yolo11n without `--fixed-camera`, and with it."""
    results = (append(zoo / YOLO11N, input="image", fixed_camera=on, verify=False, **options) for on in (False, True))
    return [Detector(result, threads=1) for result in results]


def compare_with_peers(zoo: Path) -> None:
    """From a BGR frame to boxes, in turns of 10 frames."""
    written = append(zoo / YOLO11N, input="image", fixed_camera=True, frame_format="bgr")
    ours = Detector(written, threads=1, channels="bgr")
    with TemporaryDirectory() as folder:
        peers = [open_ultralytics(x, 1) for x in (zoo / ULTRALYTICS_EXPORT, export_at_640x384(zoo, Path(folder)))]
    print_header("Clip", "Fixed camera, ms", "Over Ultralytics' `predict` at 640x640", "Over its 640x384 export")
    for path in sorted((zoo / "videos").glob("*.mp4")):
        frames = (frame.pixels[..., ::-1].copy() for frame in islice(Frames(path), _PEER_FRAMES))
        ms, count = np.zeros(3), 0
        for turn in run_in_turns([ours.stream(), *peers], frames):
            ms, count = ms + turn.ms, count + len(turn.results)
        print_row(path.stem, f"{ms[0] / count:.1f}", *(f"{x:.2f}x" for x in ms[1:] / ms[0]))


def main() -> None:
    arguments = make_parser(__doc__, ["videos", "extremes", "tiles", "peers"]).parse_args()
    zoo, parts = arguments.zoo, arguments.parts
    whole, fixed = open_both(zoo)
    shares = ("Sure, found again", "Our sure, confirmed", "All, found again", "All ours, confirmed")
    print_header("Clip", "Frames", "Whole, ms", "Fixed camera, ms", "Speed", *shares)
    for path in sorted((zoo / "videos").glob("*.mp4")) if "videos" in parts else ():
        print_gain(path.stem, compare_on_clip(whole, fixed.stream(), (frame.pixels for frame in Frames(path))))
    for name, (first, *rest) in make_extremes(zoo) if "extremes" in parts else ():
        stream = fixed.stream()
        stream(first)
        whole(first)
        print_gain(name, compare_on_clip(whole, stream, rest))
    if "tiles" in parts:
        whole, fixed = open_both(zoo, tile=640)
        print_gain("4K in tiles", compare_on_clip(whole, fixed.stream(), make_large_clip(zoo)))
    if "peers" in parts:
        compare_with_peers(zoo)


if __name__ == "__main__":
    main()
