"""An option takes effect or is refused, and an option that a refusal suggests is the way past it."""

from functools import cache

import onnx
import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.core.errors import Message, Option
from nms_onnx.spec.settings import OPTIONS
from tests import builders
from tests.importers.end2end import endings
from tests.importers.preprocessing.test_choice import in_its_weights
from tests.support import DEMO

MODELS = {
    "raw": builders.yolov8,
    "no NMS needed": endings.end_to_end,
    "NMS stays inside": endings.two_stages,
}
USUAL = {"input": "image", "channels": "rgb", "mean": 0, "std": 255, "fit": "letterbox", "pushdown": False}
# For each option, a value that none of the models would get by default.
VALUES = {
    **{"conf": 0.37, "max_det": 7, "classes": "1", "class_conf": {1: 0.6}, "multi_label": True},
    **{"runtime_thresholds": True, "iou": 0.33, "method": "matrix", "sigma": 0.3, "overlap": "ios", "agnostic": True},
    **{"layout": "packed", "target": "gpu", "candidates": 50, "rounds": 3, "input": "tensor", "frame": "200x100"},
    **{"frame_format": "bgr", "antialias": False, "tile": 48, "tile_overlap": 0.4, "size": "64x64", "batch": 2},
    **{"fixed_camera": True, "refresh": 7, "float16": True},
    **{"masks": 8, "dequantise": True, "channels": "bgr", "mean": 9, "std": 200, "fit": "top-left", "pad": 3},
    **{"colour_space": "bt709", "padded_rows": True, "rotate": 90, "region": "0,0,0.5,1"},
    **{"group": "0,1", "min_size": 5, "class_scores": True, "crops": 16, "crop_margin": 0.1, "align": "arcface"},
}
SPEED_UPS = {"pushdown", "trim_padding"}  # their own tests cover them, since they apply only where they pay


@cache
def graph_of(name):
    return nms_onnx.inspect(MODELS[name](), **USUAL).model.graph


def test_every_option_is_tried():
    assert VALUES.keys() | SPEED_UPS == OPTIONS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_an_option_changes_the_graph_or_is_refused(name):
    model, ignored = MODELS[name](), []
    for key, value in VALUES.items():
        try:
            graph = nms_onnx.inspect(model, **USUAL | {key: value}).model.graph
        except InputError:
            continue
        ignored += [key] * (graph == graph_of(name))
    assert ignored == []


def test_asking_how_to_suppress_turns_suppression_on():
    settings = nms_onnx.inspect(endings.end_to_end(), agnostic=True, pushdown=False).settings
    assert (settings.method, settings.agnostic) == ("greedy", True)
    with pytest.raises(InputError, match="agnostic has no effect"):
        nms_onnx.inspect(endings.end_to_end(), agnostic=True, method="none")


def follow_suggestions(model, **options):
    """The result, once the first value that each refusal suggests for each option is given, and those options."""
    added = {}
    for _ in range(4):
        try:
            return nms_onnx.append(model, **options, **added), added
        except InputError as error:
            suggested = [x for x in Message("{}", error).parts if isinstance(x, Option) and x.value is not None]
            new = {key: value for key, value in reversed(suggested) if key not in options | added}
            assert new, f"with {added} it suggests nothing new: {error}"
            added |= new
    raise AssertionError(f"it is still refused with {added}")


def blazeface_by_level():
    """As BlazeFace for the back camera: an output for each level, at strides 16 and 32."""
    net = builders.Net(size=(128, 128), strides=(16, 32), input_axes="nhwc")
    levels = list(zip(net.levels, (2, 6), strict=True))
    boxes = [net.rows(net.branch(x, 16 * count, bias=20.0, gain=6), 16) for x, count in levels]
    return net.model([*boxes, *(net.rows(net.branch(x, count, bias=-2.5), 1) for x, count in levels)])


@pytest.mark.parametrize(
    ("build", "options", "needed"),
    [
        (builders.FAMILIES["yolov5-raw"], {}, {"head"}),
        (builders.nanodet, {}, {"head"}),
        (builders.retinaface, {"input": "image"}, {"head"}),
        (builders.pair, {"input": "image"}, {"channels", "mean", "std", "fit"}),
        (lambda: in_its_weights(onnx.load(DEMO), 1 / 255), {"input": "image"}, {"channels", "mean", "std"}),
        (lambda: builders.yolov8(size=None, batch=None), {"target": "npu"}, {"size", "batch"}),
        (builders.yolov8, {"target": "npu", "input": "image"}, {"frame"}),
        (builders.yolov8, {"tile": 48}, {"input"}),
        (builders.yolov8, {"colour_space": "jpeg", "target": "gpu"}, {"frame_format", "input", "frame"}),
        (builders.yolov8, {"crop_margin": 0.1}, {"crops", "input"}),
        (builders.yolov8, {"sigma": 0.3}, {"method"}),
        (lambda: builders.yolov8(task="segment"), {"tile": 48, "input": "image"}, {"masks"}),
        (blazeface_by_level, {"input": "image"}, set()),
    ],
)
def test_a_suggested_option_works(build, options, needed):
    result, added = follow_suggestions(build(), **options)
    assert added.keys() == needed
    assert result.verification.checked


def test_no_sound_file_of_the_zoo_is_refused_beyond_its_suggested_options(zoo):
    """The models of the zoo's own folder are verified on photos in test_zoo.py."""
    for path in sorted((zoo / "found").glob("*.onnx")):
        if path.stem != "yunet_2022_320":  # which has no preset
            assert follow_suggestions(path, pushdown=False)[0].verification.detections, path.name
