"""Time and peak memory of each command on usual inputs and on large ones.

    python -m scripts.benchmarks.scale ZOO [--only TEXT] [--over-2gb]

Each command runs alone in a fresh process, so the figures include start-up. The larger models are made from the zoo's.
A command may need what an earlier one wrote. video.py and batched_nms.py time video and arrays.
"""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import nms_onnx
from scripts.benchmarks.harness import (
    RUN_CLI,
    make_parser,
    print_header,
    print_row,
    print_speed,
    print_speed_header,
    run_python,
)

PHOTO = "photos/000000000785.jpg"
COMMANDS = [
    "--help",
    "demo -o demo",
    "inspect yolo11n.onnx",
    "append yolo11n.onnx",
    "append yolo11n.onnx -o image.onnx --input image",
    "append yolo11n.onnx -o tiled.onnx --input image --tile 640",
    "append yolo11n.onnx -o npu.onnx --target npu",
    "append yolo11n.onnx -o batch.onnx --batch 16",
    "append yolo11n.onnx -o 1920.onnx --size 1920x1088",
    "append yolo11n.onnx -o int8.onnx --int8 16-photos",
    "append yolo11n_nms.onnx -o changed.onnx --conf 0.4",
    "append yolov8n-seg.onnx --masks 64",
    "append yolov8n-dynamic-int8.onnx",
    "append yolo26n-end-to-end.onnx",
    "append yolox-with-nms.onnx",
    "append yolov8n.onnx -o all.onnx --conf 0",
    "append 1203-classes.onnx",
    "append 250-MB.onnx",
    "split yolo11n.onnx -o pair",
    "verify yolo11n.onnx yolo11n_nms.onnx --images 16-photos",
    "build -o nms.onnx",
    "build -o nms.onnx --shape 32,8400,1203",
    f"detect yolo11n_nms.onnx {PHOTO}",
    "detect image.onnx photos --json results.json --draw drawn",
    "eval image.onnx --images photos --labels labels.json",
    "tune image.onnx --images photos --labels labels.json",
    "bench yolo11n.onnx yolo11n_nms.onnx --runs 20",
    "triton 250-MB_nms.onnx -o repository",
]
OVER_2GB = ["append 2.4-GB.onnx", f"detect 2.4-GB_nms.onnx {PHOTO}"]
MODELS = {
    "yolo11n": "models/yolo11n_fp32_640",
    "yolov8n": "models/yolov8n_fp32_640",
    "yolov8n-seg": "models/yolov8n-seg_fp32_640",
    "yolov8n-dynamic-int8": "models/yolov8n_int8dyn_opset11",
    "yolo26n-end-to-end": "found/yolo26n_e2e",
    "yolox-with-nms": "found/yolox_with_nms",
}
# The appended model against the one that it was made from.
RUNS = {
    "1,203 classes": ("1203-classes.onnx", "1203-classes_nms.onnx"),
    "confidence 0": ("yolov8n.onnx", "all.onnx"),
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
    for name, target in MODELS.items():
        Path(f"{name}.onnx").symlink_to(zoo / f"{target}.onnx")
    Path("photos").symlink_to(zoo / "coco/images")
    Path("labels.json").symlink_to(zoo / "coco/instances.json")
    Path("16-photos").mkdir()
    for photo in sorted(Path("photos").iterdir())[:16]:
        shutil.copy(photo, "16-photos")
    onnx.save(with_classes(onnx.load("yolov8n.onnx"), 1203), "1203-classes.onnx")
    onnx.save(with_ballast(onnx.load("yolov8n.onnx"), 237), "250-MB.onnx")
    if over_2gb:
        onnx.save(with_ballast(onnx.load("yolov8n.onnx"), 2400), "2.4-GB.onnx", save_as_external_data=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", default="", help="run just the commands that contain this")
    parser.add_argument("--over-2gb", action="store_true", help="also append to a 2.4 GB model with external data")
    options = parser.parse_args()
    commands = COMMANDS + OVER_2GB if options.over_2gb else COMMANDS
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make_inputs(options.zoo, options.over_2gb)
        print_header("`nms-onnx`", "Seconds", "Peak MB")
        for command in (each for each in commands if options.only in each):
            done = run_python(RUN_CLI, *shlex.split(command))
            print_row(f"`{command}`", f"{done.seconds:.2f}", f"{done.peak_megabytes:,.0f}")
        print_speed_header()
        for label, (original, appended) in RUNS.items():
            if Path(appended).exists():
                timings = nms_onnx.bench([original, appended], "photos", runs=16)
                print_speed(f"YOLOv8n at {label}", "the file as found", *timings)


if __name__ == "__main__":
    main()
