"""Check real models on Qualcomm's simulator and on WebGPU, and count their hand-overs on CoreML and NNAPI.

    pip install onnxruntime-qnn onnxruntime-ep-webgpu
    python scripts/check_accelerators.py ZOO [qnn] [webgpu] [mobile] [--size 320]

ZOO holds models/, found/ and coco/. The exit status is 1 if a node is left on the CPU, or detections are lost.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import accelerators

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.loading import load
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.preprocessor import Preprocessor

MODELS = {  # with a photo, and the network's size where it cannot be --size
    "detect": ("models/yolo11n_fp32_640.onnx", "coco/images/000000001000.jpg", None),
    "pose": ("models/yolo11n-pose_fp32_640.onnx", "coco/images/000000001000.jpg", None),
    "segment": ("models/yolov8n-seg_fp32_640.onnx", "coco/images/000000001000.jpg", None),
    "rotated": ("found/yolo26n-obb_e2e.onnx", "found/boats.jpg", 640),
}
INPUTS = {"tensor": {}, "image": {"input": "image", "frame": "1280x720"}}
CLEAR_SCORE = 0.35  # far enough above the threshold for float16 not to matter
LEAST_FOUND = 0.8  # where two boxes of one object nearly tie, float16 may keep the other


def check(name, zoo, size, tasks):
    print(
        f"\n| {name} | Input | Weights | Partitions | Nodes on the CPU | Detections found |\n|---|---|---|--:|--:|--:|"
    )
    passed, calibration = True, sorted((zoo / "coco/images").iterdir())[:16]
    for task, kind, weights in product(tasks, INPUTS, ["float", "int8"] if name == "qnn" else ["float"]):
        file, photo, own_size = MODELS[task]
        photos = [zoo / photo, *calibration] if weights == "int8" else None
        options = {"target": accelerators.TARGETS[name], "size": own_size or size, "int8": photos, **INPUTS[kind]}
        result = nms_onnx.append(zoo / file, verify=False, **options)
        record = result.record
        preprocessor = Preprocessor(record.input, record.head.preprocessing, record.settings)
        feeds = {preprocessor.name: preprocessor.prepare(read_photo(zoo / photo))[0]}
        on_cpu = accelerators.Placed(open_session(result.model.SerializeToString()), 0, [])
        placed = accelerators.place(result.model, name)
        wanted, found = accelerators.found_again(on_cpu.run(feeds), placed.run(feeds), CLEAR_SCORE)
        partitions = placed.partitions if name == "qnn" else ""
        left = ", ".join(placed.on_cpu[:4]) or 0
        print(f"| {task} | {kind} | {weights} | {partitions} | {left} | {found} of {wanted} |", flush=True)
        passed &= not placed.on_cpu and found >= LEAST_FOUND * wanted > 0
    return passed


def count_partitions(zoo, tasks):
    print("\n| Partitions | Input | Provider | Bare | npu |\n|---|---|---|--:|--:|")
    for task, kind in product(tasks, INPUTS):
        path = zoo / MODELS[task][0]
        bare = accelerators.mobile_partitions(load(path).proto)
        ours = accelerators.mobile_partitions(nms_onnx.append(path, target="npu", verify=False, **INPUTS[kind]).model)
        for provider in bare:
            print(f"| {task} | {kind} | {provider} | {bare[provider]} | {ours[provider]} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("checks", nargs="*", default=["mobile", "qnn", "webgpu"])
    parser.add_argument("--size", type=int, default=320, help="of the network: the simulator is slow")
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    passed = True
    for name in arguments.checks:
        if name == "mobile":
            count_partitions(arguments.zoo, arguments.tasks)
        elif reason := accelerators.missing(name):
            sys.exit(f"{name} {reason}.")
        else:
            passed &= check(name, arguments.zoo, arguments.size, arguments.tasks)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
