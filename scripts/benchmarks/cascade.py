"""Measure `--cascade`: its speed, and how many detections stay identical on photos and classes that it never saw.

python -m scripts.benchmarks.cascade ZOO [speed agreement]
"""

from pathlib import Path
from typing import Any

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.core.errors import Disagreement, InputError, with_flags
from nms_onnx.core.timing import cpu_time, interleave
from nms_onnx.pipeline.cascade.judging import count_identical
from scripts.benchmarks.harness import list_photos, make_parser, print_header, print_row, read_frames

MODELS = ("yolov8n_fp32_640", "yolo11n_fp32_640")
THRESHOLDS = (0.6, 0.25, 0.05)
KINDS = {"people": range(1), "vehicles": range(1, 9), "animals": range(14, 24)}  # of COCO's classes


def append(zoo: Path, model: str, **options: Any) -> nms_onnx.Result:
    return nms_onnx.append(zoo / f"models/{model}.onnx", input="image", verify=False, **options)


def speed(zoo: Path, model: str) -> None:
    """On 1280x720 frames that the cascade has not seen."""
    photos = list_photos(zoo)[-32:]
    results = {"float": append(zoo, model), "cascade": append(zoo, model, cascade=photos)}
    calls = {name: Detector(result, threads=1) for name, result in results.items()}
    plain, cascaded = interleave(calls, read_frames(zoo, (1280, 720), 96), clock=cpu_time).values()
    print(f"\n{model}: {cascaded.ratio:.2f}x, {cascaded.median_ms:.1f} ms against {plain.median_ms:.1f} ms")


def agreement(zoo: Path, model: str) -> None:
    """Fitted on a few photos, a few of one kind, or a video, and compared on all other photos."""
    photos = list_photos(zoo)
    plain = Detector(append(zoo, model, conf=min(THRESHOLDS)))
    expected = {photo: plain(photo) for photo in photos}
    sets: dict[str, Any] = {"32 photos": photos[::4], "16 photos": photos[1::8]}
    for kind, classes in KINDS.items():
        sets[f"20 of {kind}"] = sorted(photos, key=lambda photo: -_purity(expected[photo], classes))[:20]
    sets |= {video.name: video for video in sorted(zoo.glob("videos/*.mp4"))}
    print_header(f"{model}, fitted on", "Cells", *(f"Identical above {conf}" for conf in THRESHOLDS), text=2)
    for name, fitted in sets.items():
        try:
            result = append(zoo, model, cascade=fitted, runtime_thresholds=True)
        except (InputError, Disagreement) as error:
            print_row(name, f"refused: {with_flags(error.problem)}")
            continue
        assert result.cascade
        cascaded, cells = Detector(result), []
        unseen = [photo for photo in photos if isinstance(fitted, Path) or photo not in fitted]
        for conf in THRESHOLDS:
            pairs = [(expected[x][expected[x].scores > conf], cascaded(x, conf=conf)) for x in unseen]
            cells.append(f"{sum(count_identical(*pair) for pair in pairs)} of {sum(len(pair[0]) for pair in pairs)}")
        print_row(name, ", ".join(f"{share:.0%}" for share in result.cascade.shares), *cells)


def _purity(found: Detections, classes: range) -> int:
    """High for a photo with some objects of `classes`, and no others."""
    own = [number in classes for number in found[found.scores > 0.25].classes.tolist()]
    return min(own.count(True), 3) - 3 * own.count(False)


def main() -> None:
    parts = {"speed": speed, "agreement": agreement}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--model", action="append", help="one of the zoo's, in place of YOLOv8n and YOLO11n")
    arguments = parser.parse_args()
    for part in arguments.parts:
        for model in arguments.model or MODELS:
            parts[part](arguments.zoo, model)


if __name__ == "__main__":
    main()
