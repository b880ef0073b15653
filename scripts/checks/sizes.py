"""Check freed networks against Ultralytics' own exports of the same weights at other sizes and batches.

    pip install ultralytics onnxslim
    python -m scripts.checks.sizes FOLDER [NAME...]

Each structure is exported untrained at 640x640, freed, and compared with exports at a landscape and a portrait size.
FOLDER keeps the exports for the next run.
"""

from pathlib import Path

import numpy as np
import torch

from nms_onnx.ir.loading import load
from nms_onnx.ir.running import Runner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import canonicalise, prepare_network
from nms_onnx.passes.equality import compare_outputs
from nms_onnx.passes.sizing import resize_network
from nms_onnx.passes.speed import optimise
from nms_onnx.spec.settings import Settings
from scripts.benchmarks.harness import make_parser, print_header, print_row
from scripts.tools.export_structures import STRUCTURES, export, textures

NAMES = (
    *("yolo11n", "yolo12n", "yolo26n", "yolo26n_end2end", "yolov9t", "yolov8n_p2", "yolov8n_p6"),
    *("yolo26n_pose", "yolo26n_seg", "yolo11n_obb"),
)
OTHERS = (((448, 256), 1), ((192, 704), 2))  # (width, height), batch


def export_once(name: str, size: tuple[int, int], batch: int, folder: Path, inputs: torch.Tensor) -> Path:
    path = folder.resolve() / f"{name}_{size[0]}x{size[1]}_{batch}.onnx"
    description, options = STRUCTURES.get(name, (name, {}))
    if not path.exists():
        export(description, path, inputs, **options, imgsz=size[::-1], batch=batch)
    return path


def largest_difference(ours: TracedModel, theirs: Path, size: tuple[int, int], batch: int) -> float:
    """Raises VerificationError if it is more than rounding."""
    feeds = {ours.input.name: np.random.default_rng(1).random((batch, 3, *size[::-1]), np.float32)}
    peer = load(theirs)
    expected, found = Runner(peer, optimise=True)(feeds), Runner(ours, optimise=True)(feeds)
    compare_outputs(expected, found, ours)
    # Sorted, since a model that ranks its rows may swap those that nearly tie.
    gaps = (np.sort(found[name], axis=None) - np.sort(values, axis=None) for name, values in expected.items())
    return max(float(np.abs(gap).max()) for gap in gaps)


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(NAMES)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = textures()
    print_header("Structure", "Size, batch", "Largest difference: free", "fixed, with the rewrites", text=2)
    for name in arguments.names or NAMES:
        square = load(export_once(name, (640, 640), 1, arguments.folder, inputs))
        free = resize_network(prepare_network(canonicalise(square, False), Settings()), "free", "free")
        for size, batch in OTHERS:
            theirs = export_once(name, size, batch, arguments.folder, inputs)
            fixed = optimise(resize_network(free, size, batch), Settings())
            gaps = (f"{largest_difference(ours, theirs, size, batch):.2g}" for ours in (free, fixed))
            print_row(name, f"{size[0]}x{size[1]}, {batch}", *gaps)


if __name__ == "__main__":
    main()
