"""Export torchvision's detectors, untrained, as examples of files with NMS inside.

    pip install torch torchvision onnx
    python -m scripts.tools.export_torchvision OUT_DIR [NAME...]

Nothing is downloaded, and the files detect nothing real. Faster R-CNN is the example whose NMS cannot be replaced.
"""

from pathlib import Path
from typing import Any

import torch
from torchvision.models import detection

from scripts.benchmarks.harness import make_parser

WIDTH, HEIGHT, CLASSES = 256, 192, 6
RESIZING = {"min_size": 128, "max_size": 256}  # inside the graph, and to another size than the input's

DETECTORS: dict[str, tuple[Any, dict[str, int]]] = {
    "ssdlite": (detection.ssdlite320_mobilenet_v3_large, {}),
    "retinanet": (detection.retinanet_resnet50_fpn, RESIZING),
    "fcos": (detection.fcos_resnet50_fpn, RESIZING),
    "faster_rcnn": (detection.fasterrcnn_mobilenet_v3_large_320_fpn, RESIZING),
}


def export(name: str, folder: Path) -> Path:
    torch.manual_seed(0)
    make, options = DETECTORS[name]
    model = make(weights=None, weights_backbone=None, num_classes=CLASSES, **options)
    pictures = torch.rand(2, 3, HEIGHT, WIDTH)
    settle_statistics(model, pictures)
    path = folder / f"{name}.onnx"
    torch.onnx.export(model.eval(), (pictures[:1],), path, input_names=["images"], opset_version=17, dynamo=False)
    return path


def settle_statistics(model: torch.nn.Module, pictures: torch.Tensor) -> None:
    """With its default batch statistics, an untrained network's outputs vanish or overflow."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(pictures)


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(DETECTORS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or DETECTORS:
        print(export(name, arguments.folder))


if __name__ == "__main__":
    main()
