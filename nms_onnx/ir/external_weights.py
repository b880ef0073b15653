"""Holding a large model's weights once, beside its graph, so that each edited copy of the graph is small."""

from dataclasses import replace
from itertools import count

from onnx import TensorProto, numpy_helper

from nms_onnx.ir import topology
from nms_onnx.ir.loading import LoadedModel

LARGE_MODEL_BYTES = 2**25
LARGE_TENSOR_BYTES = 2**16
_NUMBERS = count()


def externalise_weights(loaded: LoadedModel) -> LoadedModel:
    """Move the large float weights of `loaded`, which must be a private copy, into its `arrays`.

    Each leaves a reference behind, as external data does. Once `arrays` is not None, each pass does this too.
    """
    if loaded.data_folder:
        return loaded  # they were never loaded
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    tensors = [each for each in loaded.proto.graph.initializer if each.data_type in floats]
    sizes = [tensor.ByteSize() for tensor in tensors]
    arrays = dict(loaded.arrays or {})
    if sum(sizes) < LARGE_MODEL_BYTES:
        return replace(loaded, arrays=arrays)
    for tensor in (tensor for tensor, size in zip(tensors, sizes, strict=True) if size >= LARGE_TENSOR_BYTES):
        place = f"array-{next(_NUMBERS)}"
        arrays[place] = numpy_helper.to_array(tensor)
        reference = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        reference.data_location = TensorProto.EXTERNAL
        reference.external_data.add(key="location", value=place)
        tensor.CopyFrom(reference)
    small = topology.copy_of(loaded.proto)  # only a copy gives the memory back
    return replace(loaded, proto=small, arrays=arrays)
