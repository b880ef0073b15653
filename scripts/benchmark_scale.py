"""Time and peak memory of each command on a usual input and on one about ten times as large.

    python scripts/benchmark_scale.py ZOO [--only TEXT] [--over-2gb]

Each command runs alone in a fresh process, so the figures include start-up. The larger models are made from the zoo's.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import nms_onnx

COMMANDS = [
    "--help",
    "demo -o demo",
    "inspect yolo11n.onnx",
    "append yolo11n.onnx",
    "append yolov8n.onnx",
    "append yolov5n.onnx",
    "append dynamic.onnx",
    "append dynamic.onnx -o 2048.onnx --size 2048 --batch 1",
    "append dynamic.onnx -o 32.onnx --size 640 --batch 32",
    "append 1203-classes.onnx",
    "append 250-MB.onnx",
    "append yolov8n.onnx -o all.onnx --conf 0",
    "verify yolo11n.onnx yolo11n_nms.onnx --images photos",
    "build -o nms.onnx",
    "build -o nms.onnx --shape 1,8400,1203 --multi-label",
    "detect yolo11n_nms.onnx photos/000000000785.jpg",
    "detect yolo11n_nms.onnx photos --json results.json --draw drawn",
    "eval yolo11n_nms.onnx --images photos --labels labels.json",
    "triton yolo11n_nms.onnx -o repository",
    "triton 250-MB_nms.onnx -o repository",
]
# The appended model against the one that it was made from, at the larger sizes.
RUNS = {
    "2048 px": ("dynamic.onnx", "2048.onnx", {"size": 2048}),
    "batch 32": ("dynamic.onnx", "32.onnx", {"batch": 32}),
    "1,203 classes": ("1203-classes.onnx", "1203-classes_nms.onnx", {}),
    "confidence 0": ("yolov8n.onnx", "all.onnx", {}),
}


def with_classes(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """YOLOv8n with its 80 class filters repeated, each repeat a little less sure."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and list(weights[node.input[1]].dims) == [80, 80, 1, 1]:
            kernel, bias = (numpy_helper.to_array(weights[name])[np.arange(count) % 80] for name in node.input[1:])
            for name, values in zip(node.input[1:], (kernel, bias - np.float32(np.arange(count) // 80)), strict=True):
                weights[name].CopyFrom(numpy_helper.from_array(values, name))
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64 and numpy_helper.to_array(tensor).tolist() == [1, 80, -1]:
            tensor.CopyFrom(numpy_helper.from_array(np.array([1, count, -1]), tensor.name))
    model.graph.ClearField("value_info")
    model.ClearField("metadata_props")
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4 + count
    return model


def with_ballast(model: onnx.ModelProto, megabytes: int) -> onnx.ModelProto:
    """The model with more weights, in a chain of products that shifts its input by almost nothing."""
    graph, side = model.graph, 2048
    for node in graph.node:
        node.input[:] = ["shifted" if name == "images" else name for name in node.input]
    constants = {"flat": np.array([1, -1]), "start": np.array([0]), "stop": np.array([side]), "axis": np.array([1])}
    nodes = [
        helper.make_node("Reshape", ["images", "flat"], ["pixels"]),
        helper.make_node("Slice", ["pixels", "start", "stop", "axis"], ["layer0"]),
    ]
    random, count = np.random.default_rng(0), round(megabytes * 1e6 / (4 * side**2))
    for layer in range(count):
        graph.initializer.append(
            numpy_helper.from_array((random.random((side, side), np.float32) - 0.5) / 14, f"w{layer}")
        )
        nodes.append(helper.make_node("MatMul", [f"layer{layer}", f"w{layer}"], [f"layer{layer + 1}"]))
    nodes += [
        helper.make_node("ReduceMean", [f"layer{count}"], ["shift"]),
        helper.make_node("Add", ["images", "shift"], ["shifted"]),
    ]
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    for node in reversed(nodes):
        graph.node.insert(0, node)
    return model


def make_inputs(zoo: Path, over_2gb: bool) -> None:
    links = {f"{name}.onnx": f"models/{name}_fp32_640.onnx" for name in ("yolo11n", "yolov8n", "yolov5n")}
    links |= {
        "dynamic.onnx": "models/yolov8n_fp32_dynamic.onnx",
        "photos": "coco/images",
        "labels.json": "coco/instances.json",
    }
    for name, target in links.items():
        Path(name).symlink_to(zoo / target)
    onnx.save(with_classes(onnx.load("yolov8n.onnx"), 1203), "1203-classes.onnx")
    onnx.save(with_ballast(onnx.load("yolov8n.onnx"), 237), "250-MB.onnx")
    if over_2gb:
        onnx.save(with_ballast(onnx.load("yolov8n.onnx"), 2400), "2.4-GB.onnx", save_as_external_data=True)


def measure(command: str) -> tuple[float, float]:
    """Seconds and peak megabytes. The child reports its own peak, since a forked one starts with its parent's."""
    report = "import atexit; atexit.register(lambda: open('status', 'w').write(open('/proc/self/status').read()))"
    code = f"{report}; from nms_onnx.cli import main; main()"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *shlex.split(command)], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    return seconds, int(Path("status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default="", help="run just the commands that contain this")
    parser.add_argument("--over-2gb", action="store_true", help="also append to a 2.4 GB model with external data")
    options = parser.parse_args()
    large = ["append 2.4-GB.onnx", "detect 2.4-GB_nms.onnx photos/000000000785.jpg"] * options.over_2gb
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make_inputs(options.zoo, options.over_2gb)
        print("| `nms-onnx` | Seconds | Peak MB |\n|---|--:|--:|")
        for command in (each for each in (*COMMANDS, *large) if options.only in each):
            print("| `{}` | {:.2f} | {:,.0f} |".format(command, *measure(command)), flush=True)
        print("\n| YOLOv8n at | As found, ms | With NMS, ms | Speed |\n|---|--:|--:|--:|")
        for label, (original, appended, sizes) in RUNS.items():
            if Path(appended).exists():
                found, ours = nms_onnx.bench([original, appended], "photos", runs=3 if sizes else 32, **sizes)
                print(f"| {label} | {found.median_ms:,.0f} | {ours.median_ms:,.0f} | {ours.ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
