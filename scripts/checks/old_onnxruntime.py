"""Check that saved models give the same detections under an old ONNX Runtime, which gets a venv of its own.

    python -m scripts.checks.old_onnxruntime ZOO [--version 1.20.1] [--only tile]

The exit status is 1 if a model fails or differs.
"""

import sys
import tempfile
from pathlib import Path

from scripts.checks.other_python import KINDS, SMALL, Case, check, make_case_parser, make_venv

FAMILIES = [
    Case("models/yolo11n-pose_fp32_640", SMALL | {"input": "image", "method": "blend"}),
    Case("models/yolov8n_int8dyn_opset11", {}),
    Case("models/yolov5n_fp32_3heads", {"head": "yolov5-raw"}),
    Case("models/yolox_nano_416", {"input": "image"}),
    Case("models/picodet_s_320", {"head": "picodet"}),
    Case("models/ultraface_rfb320_decoded", {}),
    Case("models/yunet_n_dynamic", {}),
    Case("found/yolo26n_e2e", SMALL),
    Case("found/yolo26n-obb_e2e", {"iou": 0.45}),
    Case("found/yolox_with_nms", {}),
    Case("found/deimv2_atto", {}),
]


def main() -> None:
    parser = make_case_parser(__doc__)
    parser.add_argument("--version", default="1.20.1")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        python = make_venv(Path(folder), f"onnxruntime=={arguments.version}", "numpy")
        passed = check([python], KINDS + FAMILIES, arguments)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
