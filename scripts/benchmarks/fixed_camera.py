"""The speed and agreement of `--fixed-camera` on the zoo's videos, in CPU time on one thread (docs/fixed-camera.md).

python -m scripts.benchmarks.fixed_camera ZOO [videos] [extremes]
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from nms_onnx import Detector, append
from nms_onnx.evaluation.clips import ClipGain, compare_on_clip
from nms_onnx.runtime.media.frames import Frames
from scripts.benchmarks.harness import YOLO11N, make_parser, print_header, print_row, read_frames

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


def main() -> None:
    parser = make_parser(__doc__, ["videos", "extremes"])
    parser.add_argument("--frames", type=int, help="use only so many frames of each video")
    arguments = parser.parse_args()
    whole, fixed = (
        Detector(append(arguments.zoo / YOLO11N, input="image", fixed_camera=is_fixed, verify=False), threads=1)
        for is_fixed in (False, True)
    )
    shares = ("Sure, found again", "Our sure, confirmed", "All, found again", "All ours, confirmed")
    print_header("Clip", "Frames", "Whole, ms", "Fixed camera, ms", "Speed", *shares)
    for path in sorted((arguments.zoo / "videos").glob("*.mp4")) if "videos" in arguments.parts else ():
        frames = (frame.pixels for frame in islice(Frames(path), arguments.frames))
        print_gain(path.stem, compare_on_clip(whole, fixed.stream(), frames))
    for name, (first, *rest) in make_extremes(arguments.zoo) if "extremes" in arguments.parts else ():
        stream = fixed.stream()
        stream(first)
        whole(first)
        print_gain(name, compare_on_clip(whole, stream, rest))


if __name__ == "__main__":
    main()
