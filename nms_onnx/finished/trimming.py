"""How far the padding of a model that needs no NMS may be trimmed. docs/image-input.md has the measurements."""

from msgspec.structs import replace
from onnx import ModelProto

from nms_onnx.spec.head import Preprocessing

_ALIGNED = 64  # half of what is trimmed is then whole cells, so a centred photo lies on the grid as in the square


def trimmed_with_care(steps: Preprocessing, model: ModelProto) -> Preprocessing:
    """YOLO26 keeps its accuracy at multiples of 64. YOLOv10, which reads each distance from 16 bins, does not."""
    kernels = {node.input[1] for node in model.graph.node if node.op_type in ("Conv", "ConvInteger")}
    has_bins = any(tensor.name in kernels and tensor.dims == [1, 16, 1, 1] for tensor in model.graph.initializer)
    return replace(steps, may_trim=not has_bins, trim_multiple=_ALIGNED)
