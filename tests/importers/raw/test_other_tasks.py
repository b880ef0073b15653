"""Files that are no ONNX detector are told what they are."""

import zipfile

import pytest

import nms_onnx
from nms_onnx import InputError
from tests.builders import Net
from tests.importers.raw.support import found


def scores(net):
    return net.branch(net.levels[-1], 10).apply("GlobalAveragePool")


def logits(net, classes=6):
    return net.branch(net.levels[0], classes)


def enlarged(net):
    return logits(net).apply("Resize", None, net.g.constant([1.0, 1.0, 4.0, 4.0]).cast(1))


@pytest.mark.parametrize(
    ("outputs", "kind"),
    [
        (lambda net: [scores(net).reshape(1, 1, 10)], "classifier"),
        (lambda net: [scores(net).reshape(-1)], "classifier"),
        (lambda net: [scores(net).reshape(1, 10), net.levels[-1]], "classifier"),
        (lambda net: [logits(net)], "segmenter"),
        (lambda net: [(logits(net, 1) + logits(net, 1)).apply("Sigmoid")], "segmenter"),
        (lambda net: [enlarged(net).transpose(0, 2, 3, 1), enlarged(net)], "segmenter"),
        (lambda net: [enlarged(net).apply("ArgMax", axis=1, keepdims=0).cast(1)], "segmenter"),
    ],
)
def test_other_tasks_are_named(outputs, kind):
    net = Net(strides=(4, 32))
    with pytest.raises(InputError, match=f"is not a detector.*{kind}"):
        found(net.model(outputs(net)))


def test_a_detector_with_one_fine_map_is_not_called_a_segmenter():
    net = Net(strides=(4,))
    with pytest.raises(InputError, match="cannot tell how to decode"):
        found(net.model([net.g.concat([logits(net, 3).apply("Sigmoid"), logits(net, 2), logits(net, 2)], 1)]))


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("ultralytics.nn.tasks", "yolo export model='my best.pt' format=onnx"),
        ("models.yolo", "python export.py --weights 'my best.pt' --include onnx"),
        ("yolov6.models.yolo", "export_onnx.py --weights 'my best.pt'"),
        ("collections", "torch.onnx.export"),
    ],
)
def test_a_checkpoint_gets_the_command_that_exports_it(tmp_path, monkeypatch, module, command):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("my best.pt", "w") as archive:
        archive.writestr("best/data.pkl", f"c{module}\nModel\n")
    with pytest.raises(InputError, match=command):
        nms_onnx.inspect("my best.pt")


def test_a_tflite_file_gets_the_command_that_converts_it(tmp_path):
    (tmp_path / "ssd.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    with pytest.raises(InputError, match=r"tf2onnx.convert --tflite \S+ssd.tflite'? --output \S+ssd.onnx"):
        nms_onnx.inspect(tmp_path / "ssd.tflite")
