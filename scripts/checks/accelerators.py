"""Check real models on Qualcomm's simulator and on WebGPU, and count their hand-overs on CoreML and NNAPI.

    pip install onnxruntime-qnn onnxruntime-ep-webgpu
    python -m scripts.checks.accelerators ZOO [qnn] [webgpu] [mobile] [--size 320]

The exit status is 1 if a node is left on the CPU, or detections are lost.
"""

import sys
from itertools import product

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.loading import load
from nms_onnx.runtime.preprocessor import Preprocessor
from scripts.benchmarks.harness import YOLO11N, list_photos, make_parser, print_header, print_row, read_feeds
from scripts.checks import simulators

MODELS = {  # with a photo, and the network's size where it cannot be --size
    "detect": (YOLO11N, "coco/images/000000001000.jpg", None),
    "pose": ("models/yolo11n-pose_fp32_640.onnx", "coco/images/000000001000.jpg", None),
    "segment": ("models/yolov8n-seg_fp32_640.onnx", "coco/images/000000001000.jpg", None),
    "rotated": ("found/yolo26n-obb_e2e.onnx", "found/boats.jpg", 640),
}
INPUTS = {"tensor": {}, "image": {"input": "image", "frame": "1280x720"}}
CLEAR_SCORE = 0.35  # far enough above the threshold for float16 not to matter
LEAST_FOUND = 0.8  # where two boxes of one object nearly tie, float16 may keep the other


def check(name, zoo, size, tasks):
    print_header(name, "Input", "Weights", "Partitions", "Nodes on the CPU", "Detections found", text=3)
    passed, calibration = True, list_photos(zoo, 16)
    for task, kind, weights in product(tasks, INPUTS, ["float", "int8"] if name == "qnn" else ["float"]):
        file, photo, own_size = MODELS[task]
        photos = [zoo / photo, *calibration] if weights == "int8" else None
        options = {"target": simulators.TARGETS[name], "size": own_size or size, "int8": photos, **INPUTS[kind]}
        result = nms_onnx.append(zoo / file, verify=False, **options)
        record = result.record
        preprocessor = Preprocessor(record.input, record.head.preprocessing, record.settings)
        feeds = read_feeds(preprocessor, zoo / photo)
        on_cpu = simulators.Placed(open_session(result.model.SerializeToString()), 0, [])
        placed = simulators.place(result.model, name)
        wanted, found = simulators.found_again(on_cpu.run(feeds), placed.run(feeds), CLEAR_SCORE)
        partitions = placed.partitions if name == "qnn" else ""
        left = ", ".join(placed.on_cpu[:4]) or 0
        print_row(task, kind, weights, partitions, left, f"{found} of {wanted}")
        passed &= not placed.on_cpu and found >= LEAST_FOUND * wanted > 0
    return passed


def count_partitions(zoo, tasks):
    print_header("Partitions", "Input", "Provider", "Bare", "npu", text=3)
    for task, kind in product(tasks, INPUTS):
        path = zoo / MODELS[task][0]
        bare = simulators.mobile_partitions(load(path).proto)
        ours = simulators.mobile_partitions(nms_onnx.append(path, target="npu", verify=False, **INPUTS[kind]).model)
        for provider in bare:
            print_row(task, kind, provider, bare[provider], ours[provider])


def main():
    parser = make_parser(__doc__, ["mobile", "qnn", "webgpu"])
    parser.add_argument("--size", type=int, default=320, help="of the network: the simulator is slow")
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    passed = True
    for name in arguments.parts:
        if name == "mobile":
            count_partitions(arguments.zoo, arguments.tasks)
        elif reason := simulators.missing(name):
            sys.exit(f"{name} {reason}.")
        else:
            passed &= check(name, arguments.zoo, arguments.size, arguments.tasks)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
