"""A quick part of scripts/checks/matrix.py: the demo model, in the cells that no other test covers."""

import pytest

from nms_onnx.cli.demo.scenes import make_scene
from scripts.checks.matrix import RUNTIMES, Subject, check_cell
from scripts.checks.runtime_adapters import OpenCv
from tests.support import DEMO

CELLS = [
    *((runtime, kind) for runtime in ("opencv", "openvino", "wasm", "node") for kind in ("int8", "float16")),
    *(("opencv", "YUV"), ("node", "fixed camera")),
    *(("onnx2tf2-npu", "YUV"), ("onnx2tf2-cpu", "image"), ("onnx2tf1-npu", "image"), ("onnx2tf1-cpu", "image")),
]


class SwappingCorners(OpenCv):
    """It does to the boxes what a converter once did."""

    def open(self, model):
        run = super().open(model)
        return lambda feeds: (outputs := run(feeds)) | {"det_boxes": outputs["det_boxes"][..., [0, 2, 1, 3]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@pytest.fixture(scope="module")
def subject(folder):
    for number in range(16):
        make_scene(number).image.save(folder / f"{number}.png")
    return Subject(DEMO, None, sorted(folder.glob("*.png")), [(640, 480)])


@pytest.mark.parametrize(("name", "kind"), CELLS)
def test_a_cell(name, kind, subject, folder, require):
    require(RUNTIMES[name].needs)
    cell = check_cell(RUNTIMES[name], kind, subject, folder)
    assert cell.is_good, cell


def test_scrambled_boxes_show(subject, folder, require):
    require("opencv")
    cell = check_cell(RUNTIMES["opencv"]._replace(engine=SwappingCorners), "image", subject, folder)
    assert (cell.is_good, cell.error) == (False, "")
