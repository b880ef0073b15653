"""Recognition alone, which is far quicker than a whole `inspect`."""

from nms_onnx.importers.raw.recognition import recognise
from tests.support import traced_network


def probed(model):
    return traced_network(model)


def found(model, head=None, anchors=None):
    return recognise(probed(model), head, anchors).head
