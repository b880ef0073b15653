"""Recognition alone, which is far quicker than a whole `inspect`."""

from nms_onnx.heads.recognition import recognise
from nms_onnx.host.loading import load
from nms_onnx.passes.prepare import prepare
from nms_onnx.spec.settings import Settings


def probed(model):
    return prepare(load(model), Settings(), [])


def found(model, head=None, anchors=None):
    return recognise(probed(model), head, anchors).head
