"""Export untrained detectors, to try nms-onnx on graphs that it was not developed on.

    pip install ultralytics onnxslim
    python -m scripts.tools.export_structures OUT_DIR [NAME...] [--images DIR]

The graphs come from the descriptions that Ultralytics installs, so nothing is downloaded. They detect nothing real.
"""

import contextlib
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image
from ultralytics import RTDETR, YOLO

from nms_onnx.core.errors import InputError
from nms_onnx.core.sessions import open_session
from scripts.benchmarks.harness import make_parser

CONFIDENCE = 0.25
PASSING_SHARE = 0.005
SAMPLES, SAMPLE_SIDE = 8, 384

# File name: description, export options. `classes` and `newest` are this script's own.
STRUCTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "yolov9t": ("yolov9t", {}),
    "yolo12n": ("yolo12n", {}),
    "yolo26n": ("yolo26n", {}),
    "yolo26n_pose": ("yolo26n-pose", {}),
    "yolo26n_obb": ("yolo26n-obb", {}),
    "yolo26n_seg": ("yolo26n-seg", {}),
    "yolo26n_end2end": ("yolo26n", {"nms": False}),  # False selects the head that needs no NMS
    "yolov8n_p2": ("yolov8n-p2", {}),
    "yolov8n_p6": ("yolov8n-p6", {}),
    "yolov8n_obb": ("yolov8n-obb", {}),
    "yolo11n_obb": ("yolo11n-obb", {}),
    "yolov5nu": ("yolov5n", {}),
    "yolo11n_one_class": ("yolo11n", {"classes": 1}),
    "yolo11n_640x384": ("yolo11n", {"imgsz": (384, 640)}),
    "yolo11n_pose_dynamic": ("yolo11n-pose", {"dynamic": True}),
    "yolo11n_seg_dynamic": ("yolo11n-seg", {"dynamic": True}),
    "yolo11n_dynamic_unsimplified": ("yolo11n", {"dynamic": True, "simplify": False}),
    "yolov8n_opset11": ("yolov8n", {"opset": 11}),
    "yolo11n_newest_opset": ("yolo11n", {"newest": True}),
    "yolov8n_rtdetr": ("yolov8n-rtdetr", {}),
}


def textures() -> torch.Tensor:
    """Inputs with detail at every scale and a range of contrasts, as photos have."""
    layers = [
        torch.nn.functional.interpolate(torch.randn(SAMPLES, 3, cells, cells), size=SAMPLE_SIDE, mode="bilinear")
        for cells in (2, 4, 8, 16, 48, SAMPLE_SIDE)
    ]
    return (0.45 + torch.linspace(0.05, 0.3, SAMPLES).reshape(-1, 1, 1, 1) * torch.stack(layers).sum(0)).clamp(0, 1)


def photos(folder: Path) -> torch.Tensor:
    paths = sorted(folder.iterdir())[:SAMPLES]
    pixels = np.stack([Image.open(path).convert("RGB").resize((SAMPLE_SIDE, SAMPLE_SIDE)) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@torch.no_grad()
def enliven(network: torch.nn.Module, inputs: torch.Tensor) -> None:
    """Make an untrained network's scores vary from cell to cell, with a few cells above the threshold."""
    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0  # one batch then sets the statistics
            layer.weight.fill_(0.5)  # keeps SiLU nearly linear: else each layer magnifies a photo's contrast
            layer.bias.fill_(1.0)
    network(inputs)
    network.eval()

    head = network.model[-1]
    branches = [*getattr(head, "cv3", []), *(getattr(head, "one2one_cv3", None) or [])]
    hooks = [branch[-1].register_forward_hook(_shift_bias) for branch in branches]
    network(inputs)
    for hook in hooks:
        hook.remove()


def _shift_bias(layer: Any, _: Any, logits: torch.Tensor) -> None:
    layer.bias += math.log(CONFIDENCE / (1 - CONFIDENCE)) - logits.amax(1).quantile(1 - PASSING_SHARE)


def raise_opset(path: Path) -> None:
    """Convert to the newest opset that ONNX Runtime loads, which is past what the exporter writes."""
    model = onnx.load(path)
    for opset in range(onnx.defs.onnx_opset_version(), model.opset_import[0].version, -1):
        converted = onnx.version_converter.convert_version(model, opset)
        with contextlib.suppress(InputError):
            open_session(converted.SerializeToString(), threads=1)
            onnx.save(converted, path)
            return


def export(
    description: str, target: Path, inputs: torch.Tensor, classes: int = 0, newest: bool = False, **options: Any
) -> None:
    torch.manual_seed(0)
    model = (RTDETR if "rtdetr" in description else YOLO)(f"{description}.yaml")
    if classes:
        network = type(model.model)(f"{description}.yaml", nc=classes, verbose=False)
        network.args, network.task = model.model.args, model.model.task
        model.model = network
    enliven(model.model, inputs)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # the exporter writes where it runs
        shutil.move(model.export(format="onnx", **{"imgsz": 640, **options}), target)
    if newest:
        raise_opset(target)


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("folder", type=Path, metavar="OUT_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(STRUCTURES)}")
    parser.add_argument("--images", type=Path, help="photos to set the statistics on; default: generated textures")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - STRUCTURES.keys():
        parser.error(f"there is no structure {min(unknown)!r}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = photos(arguments.images) if arguments.images else textures()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or STRUCTURES:
        description, options = STRUCTURES[name]
        target = arguments.folder.resolve() / f"{name}.onnx"
        export(description, target, inputs, **options)
        print(target, flush=True)


if __name__ == "__main__":
    main()
