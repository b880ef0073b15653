"""What Ultralytics reads from a packed model. scripts/checks/ultralytics.py runs Ultralytics itself."""

import pytest
from onnx import TensorProto

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.topology import metadata_of
from tests import builders

RGB = {"channels": "rgb", "mean": 0, "std": 255, "fit": "letterbox"}


def packed(model, **options):
    return nms_onnx.append(model, verify=False, **{"layout": "packed", **RGB, **options})


@pytest.mark.parametrize(
    ("host", "options", "words"),
    [
        ({}, {}, None),
        ({}, {"std": 1, "layout": "tensors"}, None),
        ({}, {"std": 1}, "little or nothing"),
        ({}, {"channels": "bgr"}, "little or nothing"),
        ({}, {"fit": "stretch"}, "stretched"),
        ({}, {"input": "image"}, "For Ultralytics, write it with"),
        ({}, {"input": "image", "mean": 128}, "not a frame. Run it with nms_onnx.Detector"),
        ({"input_axes": "nhwc"}, {}, "float32 NHWC"),
        ({"input_type": TensorProto.UINT8}, {"std": 1}, "uint8 NCHW"),
    ],
)
def test_append_says_when_ultralytics_would_not_do(host, options, words):
    notes = [note for note in packed(builders.yolov8(**host), **options).notes if "Ultralytics" in note]
    assert [words in note for note in notes] == ([True] if words else [])


@pytest.mark.parametrize("options", [{}, {"target": "gpu"}, {"method": "none"}, {"size": "free"}])
def test_the_batch_axis_has_a_name_only_if_the_size_is_free(options):
    model = packed(builders.yolov8(), batch="free", **options).model
    batch = open_session(model.SerializeToString(), threads=1).get_outputs()[0].shape[0]
    assert batch == ("batch" if "size" in options else None)


def test_the_metadata_of_the_export_does_not_mislead_it():
    model = builders.yolov8()
    for key, value in {"stride": "64", "head": "RTDETRDecoder"}.items():
        model.metadata_props.add(key=key, value=value)
    stored = metadata_of(packed(model).model)
    assert (stored["imgsz"], stored["stride"], stored["head"]) == ("[64, 96]", "32", "Detect")
