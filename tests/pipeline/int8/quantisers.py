"""Small detectors in the int8 forms that ONNX Runtime's own tools write."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir import topology


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def integer_weights(model):
    """Of each int8 convolution."""
    nodes, weights = list(topology.all_nodes(model)), {each.name: each for each in topology.all_tensors(model)}
    made_by = topology.producers(nodes)
    sources = (made_by.get(node.input[1]) for node in nodes if node.op_type == "Conv")
    return [onnx.numpy_helper.to_array(weights[node.input[0]]) for node in sources if node]


def kernels_of(model, folder):
    """The operators that ONNX Runtime runs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return operators(onnx.load(options.optimized_model_filepath))


def scene_tensor(seed, size=(320, 320)):
    return np.asarray(make_scene(seed).image.resize(size), np.float32).transpose(2, 0, 1)[None] / 255


def save_scenes(folder):
    """As many photos as `int8` needs."""
    for seed in range(16):
        make_scene(seed).image.save(folder / f"{seed:02}.bmp")
    return sorted(folder.iterdir())


def _quantised(tool, model, *arguments, **options):
    with TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "float.onnx"))
        tool(Path(folder, "float.onnx"), Path(folder, "int8.onnx"), *arguments, **options)
        return onnx.load(Path(folder, "int8.onnx"))


def dynamic_int8(model, weights="QUInt8", **options):
    return _quantised(quantize_dynamic, model, weight_type=QuantType[weights], **options)


def static_int8(model, form="QDQ", size=(320, 320), activations="QUInt8", **options):
    feeds = iter({"images": scene_tensor(seed, size)} for seed in range(3))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    return _quantised(
        quantize_static, model, reader, QuantFormat[form], activation_type=QuantType[activations], **options
    )
