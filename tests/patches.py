"""A detector whose right answers are known for any photo: it finds one red, one green and one blue rectangle.

A rectangle's score is its brightness. Each also gets a second box, 90% as large and as sure, for NMS to remove.
"""

from functools import cache

import numpy as np
from onnx import parser

import nms_onnx

NAMES = ("red", "green", "blue")
WIDTH, HEIGHT = 96, 64
ANGLE = 0.25
FIELDS = {"detect": [], "pose": ["keypoints"], "segment": ["masks"], "obb": ["angle"]}
PREPROCESSING = {"channels": "rgb", "mean": [0], "std": [255], "fit": "letterbox", "pad": 114}

# Each rectangle's class, corners as fractions of the photo, and brightness, best first.
RECTANGLES = [(2, (0.5, 0.1, 1.0, 0.5), 0.9), (0, (0.1, 0.2, 0.4, 0.9), 0.6), (1, (0.55, 0.6, 0.9, 1.0), 0.4)]
CLASSES = [number for number, _, _ in RECTANGLES]


def true_boxes(width, height):
    return np.rint([np.multiply(corners, [width, height] * 2) for _, corners, _ in RECTANGLES])


def photo(width=192, height=128, classes=CLASSES):
    pixels = np.zeros((height, width, 3), np.uint8)
    for (number, _, brightness), (x1, y1, x2, y2) in zip(
        RECTANGLES, true_boxes(width, height).astype(int), strict=True
    ):
        if number in classes:
            pixels[y1:y2, x1:x2, number] = round(255 * brightness)
    return pixels


def bare(task="detect", batch="batch", scaled=False):
    """Rows of cx, cy, w, h, three scores and the task's extras. `scaled` adds an input that multiplies the scores."""
    extras = {"detect": "", "pose": ", low, high", "segment": ", which", "obb": ", angle"}[task]
    columns = 7 + {"detect": 0, "pose": 4, "segment": 3, "obb": 1}[task]
    return parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        patches (float[{batch},3,{HEIGHT},{WIDTH}] images {", float[1] gain" * scaled})
            => (float[{batch},6,{columns}] rows {f", float[{batch},3,32,48] prototypes" * (task == "segment")})
        <
            float[{WIDTH}] xs = {{{_numbers(range(1, WIDTH + 1))}}},
            float[{HEIGHT}] ys = {{{_numbers(range(1, HEIGHT + 1))}}},
            float[3,3] eye = {{{_numbers(np.eye(3).ravel())}}},
            float[{columns}] lesser = {{{_numbers([1, 1, 0.9, 1, 0.9, 0.9, 0.9] + [1] * (columns - 7))}}},
            float half = {{0.5}}, float zero = {{0}}, float turn = {{{ANGLE}}}, int64[1] last = {{2}}
            {", float[1] gain = {1}" * (not scaled)}
        >
        {{
            grey = ReduceMin<axes = [1]>(images)
            colour = Sub(images, grey)
            peak = ReduceMax<axes = [2, 3]>(colour)
            edge = Mul(peak, half)
            logits = Sub(colour, edge)
            {"prototypes = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(logits)" * (task == "segment")}
            inside = Greater(logits, zero)
            ones = Cast<to = 1>(inside)
            in_column = ReduceMax<axes = [2], keepdims = 0>(ones)
            in_row = ReduceMax<axes = [3], keepdims = 0>(ones)
            at_x = Mul(in_column, xs)
            at_y = Mul(in_row, ys)
            x2 = ReduceMax<axes = [2]>(at_x)
            y2 = ReduceMax<axes = [2]>(at_y)
            w = ReduceSum(in_column, last)
            h = ReduceSum(in_row, last)
            high = Concat<axis = 2>(x2, y2)
            size = Concat<axis = 2>(w, h)
            low = Sub(high, size)
            reach = Mul(size, half)
            centre = Add(low, reach)
            brightness = ReduceMax<axes = [3], keepdims = 0>(peak)
            score = Mul(brightness, gain)
            scores = Mul(score, eye)
            nothing = Mul(score, zero)
            which = Add(nothing, eye)
            angle = Add(nothing, turn)
            best = Concat<axis = 2>(centre, size, scores {extras})
            second = Mul(best, lesser)
            rows = Concat<axis = 1>(best, second)
        }}
    """)


@cache
def appended(task="detect", host_batch="batch", scaled=False, preprocessing=True, names=NAMES, **options):
    """The bytes of the appended model."""
    head = {"outputs": [{"fields": ["box", "classes", *FIELDS[task]]}], "boxes": {"coding": "centre"}}
    head |= {"scores": {"classes": 3}} | ({"preprocessing": PREPROCESSING} if preprocessing else {})
    result = nms_onnx.append(bare(task, host_batch, scaled), head=head, names=names, verify=False, **options)
    return result.model.SerializeToString()


def saved(path, **options):
    path.write_bytes(appended(**options))
    return path


def labels(photos, size=(192, 128)):
    """COCO labels for `photo(*size)` saved under each of the names `photos`. No id equals its class number."""
    boxes = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in true_boxes(*size).tolist()]
    return {
        "images": [
            {"id": 100 + i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(photos)
        ],
        "categories": [{"id": 30 - 10 * number, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [
            {"id": 3 * i + number, "image_id": 100 + i, "category_id": 30 - 10 * number, "bbox": list(box)}
            for i in range(len(photos))
            for number, box in zip(CLASSES, boxes, strict=True)
        ],
    }


def _numbers(values):
    return ", ".join(str(float(value)) for value in values)
