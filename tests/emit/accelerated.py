"""Small models that, between them, use every part of the gpu and npu graphs."""

from functools import cache, partial

import nms_onnx
from tests import builders

FRAME = {"input": "image", "frame": "160x90"}
TASKS = {task: (partial(builders.yolov8, task=task), {}) for task in ("detect", "pose", "segment", "obb")}
CASES = {
    **TASKS,
    **{f"{task}, image": (build, FRAME) for task, (build, _) in TASKS.items()},
    **{name: (build, {"head": name}) for name, build in builders.FAMILIES.items() if name != "yolov8"},
    "large frame": (
        builders.yolov8,
        {"input": "image", "frame": "640x360", "frame_format": "bgra", "layout": "packed"},
    ),
    "nv12": (builders.yolov8, {**FRAME, "frame_format": "nv12", "rotate": 90, "region": "0,0 1,0.1 0.9,1 0.1,0.9"}),
    "yuyv": (TASKS["obb"][0], {**FRAME, "frame_format": "yuyv", "rotate": 180, "region": "0.1,0 1,0.1 0.5,1"}),
    "masks": (TASKS["segment"][0], {**FRAME, "masks": 8}),
    "classes": (builders.yolov8, {"multi_label": True, "classes": [0, 1], "runtime_thresholds": True}),
    "batch": (partial(builders.yolov5, batch=None, size=None), {"batch": 2, "size": "96x64", "max_det": 200}),
    "matrix": (builders.yolov8, {"method": "matrix", "overlap": "ios", "class_conf": {1: 0.3}}),
    "blend": (TASKS["pose"][0], {"method": "blend", "overlap": "diou"}),
    "groups": (
        partial(builders.yolov8, classes=5),
        {**FRAME, "group": ["0,4", "both=1,3"], "min_size": 20, "class_scores": True},
    ),
    "none": (builders.yolov8, {"method": "none"}),
}


@cache
def accelerated(case, target):
    """Do not change the result, which is shared."""
    build, options = CASES[case]
    return nms_onnx.append(build(), target=target, verify=False, **{"candidates": 100, "max_det": 60} | options)
