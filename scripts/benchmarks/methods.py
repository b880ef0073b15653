"""Each method and overlap on yolo11n: against OpenCV and supervision, the time that it adds, and its AP.

    pip install opencv-python-headless supervision
    python -m scripts.benchmarks.methods ZOO [peers] [time] [ap]

`ap` takes some minutes. The exit status is 1 if a result differs from a peer's.
"""

import sys

import numpy as np

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import interleave
from nms_onnx.reference.decode import decode
from nms_onnx.runtime.preprocessor import Preprocessor
from scripts.benchmarks.harness import YOLO11N, list_photos, make_parser, print_header, print_row, read_feeds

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
    record, session = nms_onnx.inspect(zoo / YOLO11N).record, open_session(zoo / YOLO11N, threads=1)
    preprocessor, frames = Preprocessor(record.input, record.head.preprocessing), []
    for photo in list_photos(zoo, count):
        (raw,) = session.run(None, read_feeds(preprocessor, photo))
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
    print_header("Peer", "Photos with the same boxes", "Detections", "Largest difference in score")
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
        print_row(name, f"{same} of {len(frames)}", total, f"{gap:.1e}")
        passed &= same == len(frames) and total > 0 and gap < 1e-5
    return passed


def time_methods(frames):
    """The selection alone, on one thread, less the default's time."""
    usual, low = (
        interleave({name: selector(conf=conf, **options) for name, options in VARIANTS.items()}, frames * rounds)
        for conf, rounds in ((0.25, 5), (0.001, 1))
    )
    print_header("Method", "Added at confidence 0.25: median, ms", "95th percentile", "At 0.001: median")
    for name in VARIANTS:
        median, slow = usual[name].median_ms - usual["greedy"].median_ms, usual[name].p95_ms - usual["greedy"].p95_ms
        print_row(name, f"{median:+.2f}", f"{slow:+.2f}", f"{low[name].median_ms - low['greedy'].median_ms:+.1f}")


def measure_accuracy(zoo, model):
    print_header("Method", "AP", "AP50")
    for name, options in VARIANTS.items():
        (report,) = nms_onnx.evaluate(
            zoo / model, zoo / "coco/images", zoo / "coco/instances.json", max_scored=100, threads=1, **options
        )
        print_row(name, f"{report.ap:.1f}", f"{report.ap50:.1f}")


def main():
    parser = make_parser(__doc__, ["peers", "time", "ap"])
    parser.add_argument("--photos", type=int, default=48, help="for peers and time")
    parser.add_argument("--model", default=YOLO11N, help="for ap")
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
