"""Measure `append --int8` on the zoo: speed on one thread, AP on photos that it never saw, agreement and size.

    pip install faster-coco-eval
    python scripts/benchmark_int8.py ZOO                       # everything
    python scripts/benchmark_int8.py ZOO --no-ap yolo11n_fp32_640
    python scripts/benchmark_int8.py ZOO --splits 1,2,3,4 yolo11n_fp32_640 yolov8n_fp32_640

A split gives 32 of the zoo's photos to the quantiser, and measures on the others. Speed is against Ultralytics' own
export with NMS where the zoo has one, and otherwise against the bare float file, which does no NMS at all.
"""

import argparse
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static

import nms_onnx
from nms_onnx.base.sessions import open_session
from nms_onnx.base.timing import Timing, interleave
from nms_onnx.measure.accuracy import evaluate
from nms_onnx.media.photos import find_photos, read_photo
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.intake import Intake, intake_of

GIVEN = 32
PEERS = {"yolo11n_fp32_640": "yolo11n_ultralytics_nms.onnx"}
COMPARED = ("yolo11n_fp32_640", "yolov8n_fp32_640")  # also quantised by Ultralytics' recipe
MODELS: dict[str, str | None] = {  # with the head, where the file does not settle it
    **dict.fromkeys(COMPARED),
    **dict.fromkeys(("yolov8n_fp32_dynamic", "yolov8n-seg_fp32_640", "yolo11n-pose_fp32_640", "yolov5n_fp32_640")),
    "yolov5n_fp32_3heads": "yolov5-raw",
    "yolov5n_fp16_640": None,
    "yolox_nano_416": None,
    "nanodet_m_320": "nanodet",
    "picodet_s_320": "picodet",
    "fastestdet_352": None,
    "ultraface_rfb320_decoded": None,
    "ultraface_rfb320_priors": "ultraface-priors",
    "yunet_n_dynamic": None,
    "retinaface_mnet025": "retinaface",
    "blazeface_128": "blazeface",
}
COCO_CLASSES = 80
HEADER = ("Model", "Split", "Form", "Agreement", "AP", "Change", "ms", "Speed", "MB")


class Feeder(CalibrationDataReader):
    def __init__(self, intake: Intake, photos: Sequence[Path]) -> None:
        self._feeds = ({intake.name: intake.prepare(read_photo(photo))[0]} for photo in photos)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def ultralytics_recipe(path: Path, intake: Intake, photos: Sequence[Path]) -> onnx.ModelProto:
    """What Ultralytics 8.4.190 does for ONNX: ONNX Runtime's defaults, on the nodes that multiply matrices only.

    Those defaults are QDQ, min-max ranges, and int8 with one scale a tensor for weights and activations alike.
    """
    wanted = [node.name for node in onnx.load(path).graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    with TemporaryDirectory() as folder:
        target = Path(folder, "int8.onnx")
        quantize_static(onnx.load(path), target, Feeder(intake, photos), nodes_to_quantize=wanted)
        return onnx.load(target)


def timings(models: dict[str, onnx.ModelProto], intake: Intake, photos: Sequence[Path]) -> dict[str, Timing]:
    calls: dict[str, Callable[[Any], object]] = {
        form: partial(open_session(model.SerializeToString(), threads=1).run, None) for form, model in models.items()
    }
    return interleave(calls, ({intake.name: intake.prepare(read_photo(photo))[0]} for photo in photos))


def rows(name: str, split: int, arguments: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    zoo: Path = arguments.zoo
    path, photos = zoo / "models" / f"{name}.onnx", find_photos(zoo / "coco" / "images")
    given = photos[split * GIVEN : (split + 1) * GIVEN]
    unseen = [photo for photo in photos if photo not in given]
    append: Callable[..., Result] = partial(nms_onnx.append, head=MODELS[name])
    plain = append(path)
    try:
        ours = append(path, int8=given)
    except (nms_onnx.InputError, nms_onnx.VerificationError) as error:
        cause = str(error).replace(str(path), name).partition(". ")[0]
        yield name, split + 1, f"refused: {cause}", *[""] * (len(HEADER) - 3)
        return
    assert ours.int8 is not None
    intake, held_back = intake_of(plain.record, name), ours.int8.held_back
    form = f"`--int8`, {ours.int8.int8_convolutions} of {ours.int8.convolutions} convolutions"
    peer = zoo / "peers" / PEERS[name] if name in PEERS else None
    timed = {"Ultralytics' float export with NMS" if peer else "float, without NMS": onnx.load(peer or path)}
    scored = {"`append`": plain.model, form: ours.model}
    timed |= scored
    if name in COMPARED and not arguments.no_peer:
        theirs = "Ultralytics' int8 recipe, without NMS"
        timed[theirs] = ultralytics_recipe(path, intake, given)
        scored[theirs] = append(timed[theirs], verify=False).model  # AP needs NMS
    speeds = timings(timed, intake, unseen[: arguments.runs]) if arguments.runs else {}
    aps = {}
    if plain.head.scores.classes == COCO_CLASSES and not arguments.no_ap:
        aps = {each.name: each.ap or 0.0 for each in evaluate(scored, unseen, zoo / "coco/instances.json", threads=1)}
    for label, model in timed.items():
        agreement = f"{held_back.percent}% of {held_back.float_detections}" if label == form else ""
        ap = f"{aps[label]:.1f}" if label in aps else ""
        change = f"{aps[label] - aps['`append`']:+.1f}" if label in aps and label != "`append`" else ""
        speed = (f"{speeds[label].median_ms:.1f}", f"{speeds[label].ratio:.2f}x") if speeds else ("", "")
        yield name, split + 1, label, agreement, ap, change, *speed, f"{model.ByteSize() / 1e6:.2f}"


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path, help="the folder that holds models/, peers/ and coco/")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--splits", default="1", help="which to run, from 1 to 4, such as 1,2 (default: 1)")
    parser.add_argument("--runs", type=int, default=40, help="photos to time on; 0 for none (default: 40)")
    parser.add_argument("--no-ap", action="store_true", help="leave out AP, which takes most of the time")
    parser.add_argument("--no-peer", action="store_true", help="leave out Ultralytics' int8 recipe")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    if not set(splits := arguments.splits.split(",")) <= set("1234"):
        parser.error("--splits takes numbers from 1 to 4, separated by commas")
    logging.disable(logging.WARNING)  # quantize_static's advice
    for title, names in (("Compared", COMPARED), ("Other models", [name for name in MODELS if name not in COMPARED])):
        if chosen := [name for name in names if name in (arguments.models or MODELS)]:
            print(f"\n### {title}\n")
            print_row(HEADER)
            print_row(["---", "--:", "---", *["--:"] * (len(HEADER) - 3)])
            for name in chosen:
                for split in splits:
                    for row in rows(name, int(split) - 1, arguments):
                        print_row(row)


if __name__ == "__main__":
    main()
