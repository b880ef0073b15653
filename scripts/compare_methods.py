"""Each method and overlap on yolo11n: against OpenCV and supervision, the time that it adds, and its AP.

    pip install opencv-python-headless supervision
    python scripts/compare_methods.py ZOO [peers] [time] [ap]

ZOO holds models/ and coco/. `ap` takes some minutes. The exit status is 1 if a result differs from a peer's.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import interleave
from nms_onnx.reference.decode import decode
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.preprocessor import Preprocessor

MODEL = "models/yolo11n_fp32_640.onnx"
VARIANTS = {
    "greedy": {},
    "greedy, `--iou 0.65`": {"iou": 0.65},
    "greedy, `--overlap diou`": {"overlap": "diou"},
    "greedy, `--overlap ios --iou 0.8`": {"overlap": "ios", "iou": 0.8},
    "soft": {"method": "soft"},
    "matrix": {"method": "matrix"},
    "matrix, `--sigma 0.2`": {"method": "matrix", "sigma": 0.2},
    "blend": {"method": "blend"},
    "blend, `--iou 0.65`": {"method": "blend", "iou": 0.65},
    "none": {"method": "none"},
}


def network_outputs(zoo, count):
    """yolo11n's `boxes` and `scores` for the first photos, as a model from `build` takes them."""
    record, session = nms_onnx.inspect(zoo / MODEL).record, open_session(zoo / MODEL, threads=1)
    preprocessor, frames = Preprocessor(record.input, record.head.preprocessing), []
    for photo in find_photos(zoo / "coco")[:count]:
        (raw,) = session.run(None, {preprocessor.name: preprocessor.prepare(read_photo(photo))[0]})
        boxes, scores, _ = decode(record.head, {session.get_outputs()[0].name: raw}, record.input.size)
        frames.append({"boxes": np.ascontiguousarray(boxes[None]), "scores": np.ascontiguousarray(scores[None])})
    return frames


def selector(**options):
    session = open_session(
        nms_onnx.build(shape=(1, 8400, 80), verify=False, **options).model.SerializeToString(), threads=1
    )

    def run(feeds):
        count, boxes, scores, _ = session.run(None, feeds)
        return boxes[0, : count.item()], scores[0, : count.item()]

    return run


def opencv_soft(boxes, scores, conf):
    import cv2

    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(int).tolist()
    gaussian = cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
    final, rows = cv2.dnn.softNMSBoxes(rectangles, scores.max(axis=1).tolist(), conf, 0, 0, 0.5, gaussian)
    return boxes[np.array(rows, int)], np.array(final)


def supervision_ios(boxes, scores, conf):
    import supervision as sv

    found = sv.Detections(boxes, confidence=scores.max(axis=1), class_id=scores.argmax(axis=1))
    kept = found[found.confidence > conf].with_nms(0.8, overlap_metric=sv.OverlapMetric.IOS)
    kept = kept[np.argsort(-kept.confidence, kind="stable")]
    return kept.xyxy, kept.confidence


def compare_with_peers(frames, conf=0.05):
    """OpenCV takes whole pixels and no classes, so both sides get those."""
    contests = {
        "OpenCV's softNMSBoxes": (opencv_soft, {"method": "soft", "agnostic": True}),
        "supervision's IoS": (supervision_ios, {"overlap": "ios", "iou": 0.8}),
    }
    print("\n| Peer | Photos with the same boxes | Detections | Largest difference in score |\n|---|--:|--:|--:|")
    passed = True
    for name, (theirs, options) in contests.items():
        ours, same, total, gap = selector(conf=conf, max_det=8400, **options), 0, 0, 0.0
        for frame in frames:
            feeds = frame | {"boxes": frame["boxes"].round()}
            boxes, scores = ours(feeds)
            their_boxes, their_scores = theirs(feeds["boxes"][0], feeds["scores"][0], conf)
            if np.array_equal(boxes, their_boxes):
                same, total = same + 1, total + len(boxes)
                gap = max(gap, np.abs(scores - their_scores).max(initial=0))
        print(f"| {name} | {same} of {len(frames)} | {total} | {gap:.1e} |")
        passed &= same == len(frames) and total > 0 and gap < 1e-5
    return passed


def time_methods(frames):
    """The selection alone, on one thread, less the default's time."""
    usual, low = (
        interleave({name: selector(conf=conf, **options) for name, options in VARIANTS.items()}, frames * rounds)
        for conf, rounds in ((0.25, 5), (0.001, 1))
    )
    print("\n| Method | Added at confidence 0.25: median, ms | 95th percentile | At 0.001: median |\n|---|--:|--:|--:|")
    for name in VARIANTS:
        median, slow = usual[name].median_ms - usual["greedy"].median_ms, usual[name].p95_ms - usual["greedy"].p95_ms
        print(f"| {name} | {median:+.2f} | {slow:+.2f} | {low[name].median_ms - low['greedy'].median_ms:+.1f} |")


def measure_accuracy(zoo, model):
    print("\n| Method | AP | AP50 |\n|---|--:|--:|")
    for name, options in VARIANTS.items():
        (report,) = nms_onnx.evaluate(
            zoo / model, zoo / "coco/images", zoo / "coco/instances.json", max_scored=100, threads=1, **options
        )
        print(f"| {name} | {report.ap:.1f} | {report.ap50:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", default=["peers", "time"])
    parser.add_argument("--photos", type=int, default=48, help="for peers and time")
    parser.add_argument("--model", default=MODEL, help="for ap")
    arguments = parser.parse_args()
    frames = network_outputs(arguments.zoo, arguments.photos) if arguments.parts != ["ap"] else []
    passed = "peers" not in arguments.parts or compare_with_peers(frames)
    if "time" in arguments.parts:
        time_methods(frames)
    if "ap" in arguments.parts:
        measure_accuracy(arguments.zoo, arguments.model)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
