"""Time `batched_nms` against torchvision and OpenCV, interleaved on one thread, and measure its peak memory.

    pip install torchvision opencv-python-headless
    python -m scripts.benchmarks.batched_nms

The libraries take turns. A turn is one call on each of up to 32 different scenes, so that no branch predictor learns
the input. With --scenes 1 every call follows another library's, and finds the caches cold.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nms_onnx import batched_nms
from nms_onnx.core.timing import Timing, interleave
from scripts.benchmarks.harness import make_parser, print_header, print_row, run_python

Calls = dict[str, Callable[[], Any]]

IOU = 0.45
FRAME = (1920, 1080)
BOXES_PER_OBJECT = 20
ONE_LARGE_CALL = "from scripts.benchmarks.batched_nms import *; batched_nms(*make_clusters(100_000, 1_203), IOU)"


def make_clusters(count: int, class_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, scores and classes as a detector gives them: jittered copies of objects that may overlap each other."""
    random = np.random.default_rng(seed)
    objects = max(1, count // BOXES_PER_OBJECT)
    owner = random.integers(objects, size=count)
    sizes = random.uniform(20, 120, (objects, 2))[owner]
    centres = random.uniform(0, FRAME, (objects, 2))[owner] + sizes * random.normal(0, 0.08, (count, 2))
    sizes *= np.exp(random.normal(0, 0.1, (count, 2)))
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]).astype(np.float32)
    scores = random.permutation(np.linspace(0.05, 1, count, dtype=np.float32))  # no ties, which peers break their way
    return boxes, scores, random.integers(class_count, size=objects)[owner]


def make_calls(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> Calls:
    """Each library's call, with its inputs already in the form that it wants."""
    import cv2  # here, so that the process that measures memory does not load the peers
    import torch
    import torchvision

    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    tensors = [torch.from_numpy(array) for array in (boxes, scores, classes)]
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
    labels = classes.astype(np.int32)
    return {
        "nms-onnx": lambda: batched_nms(boxes, scores, classes, IOU),
        "torchvision": lambda: torchvision.ops.batched_nms(*tensors, IOU),
        "OpenCV": lambda: cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, 0.0, IOU),
    }


def time_turns(scenes: list[Calls], seconds: float) -> list[Timing]:
    """Each contender's time for a turn through `scenes`, over at least three rounds."""
    deadline = time.perf_counter() + seconds
    rounds = itertools.takewhile(lambda number: number < 3 or time.perf_counter() < deadline, itertools.count())
    turns = {name: lambda _, name=name: [calls[name]() for calls in scenes] for name in scenes[0]}
    return list(interleave(turns, rounds, warmup=0).values())


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("--boxes", type=int, nargs="+", default=[100, 1_000, 10_000, 100_000])
    parser.add_argument("--classes", type=int, nargs="+", default=[1, 80])
    parser.add_argument("--seconds", type=float, default=2, help="for each row; at least three rounds are run")
    parser.add_argument("--scenes", type=int, default=32, help="the most in one turn; large inputs use fewer")
    arguments = parser.parse_args()

    libraries = ("nms-onnx, ms", "torchvision, ms", "OpenCV, ms")
    print_header("Boxes", "Classes", "Kept", *libraries, "Over torchvision", "Over OpenCV", text=0)
    notes, one_class = [], {}
    for count in arguments.boxes:
        for class_count in arguments.classes:
            seeds = range(max(1, min(arguments.scenes, 32_000 // count)))
            scenes = [make_calls(*make_clusters(count, class_count, seed)) for seed in seeds]
            kept = [{name: np.asarray(call()) for name, call in calls.items()} for calls in scenes]  # also warms up
            for name in scenes[0]:
                if differing := sum(len(np.setxor1d(each[name], each["nms-onnx"])) for each in kept):
                    notes.append(f"{name} differs on {differing} boxes at {count:,} boxes and {class_count} classes.")
            timings = time_turns(scenes, arguments.seconds)
            times = [timing.median_ms / len(scenes) for timing in timings]
            if class_count == 1:
                one_class[count] = times[0]
            mean_kept = round(statistics.mean(len(each["nms-onnx"]) for each in kept))
            cells = [f"{value:,}" for value in (count, class_count, mean_kept)]
            cells += [f"{value:,.{3 if value < 10 else 1}f}" for value in times]
            cells += [f"{1 / timing.ratio:.2f}x" for timing in timings[1:]]
            print_row(*cells)
    print("", *notes or ["All three kept the same boxes."], sep="\n")
    if one_class.keys() >= {10_000, 100_000}:
        print(f"One class of 100,000 boxes takes {one_class[100_000] / one_class[10_000]:.1f} times as long as 10,000.")
    peak = run_python(ONE_LARGE_CALL).peak_megabytes
    print(f"Peak memory of a whole process at 100,000 boxes and 1,203 classes: {peak:.0f} MB.")


if __name__ == "__main__":
    main()
