"""Holding a large model's weights once, beside its graph, so that each edited copy of the graph is small."""

from dataclasses import replace
from itertools import count

from onnx import TensorProto, numpy_helper

from nms_onnx.host.loading import Host
from nms_onnx.ir import topology

LARGE_MODEL_BYTES = 2**25
LARGE_TENSOR_BYTES = 2**16
_NUMBERS = count()


def parked(host: Host) -> Host:
    """Moves the large float weights out of `host`, which must be a private copy. Each leaves a reference behind."""
    if host.data_folder:
        return host  # they were never loaded
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    tensors = [each for each in host.proto.graph.initializer if each.data_type in floats]
    sizes = [tensor.ByteSize() for tensor in tensors]
    if sum(sizes) < LARGE_MODEL_BYTES:
        return replace(host, may_park=True)
    arrays = dict(host.parked)
    for tensor in (tensor for tensor, size in zip(tensors, sizes, strict=True) if size >= LARGE_TENSOR_BYTES):
        place = f"parked-{next(_NUMBERS)}"
        arrays[place] = numpy_helper.to_array(tensor)
        reference = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        reference.data_location = TensorProto.EXTERNAL
        reference.external_data.add(key="location", value=place)
        tensor.CopyFrom(reference)
    small = topology.copy_of(host.proto)  # only a copy gives the memory back
    return replace(host, proto=small, parked=arrays, may_park=True)
