"""Finding the family of a file whose ending several families share, from features of its graph.

A preset lists the features that show its family, as `signatures`. This module only finds the features.
"""

from typing import NamedTuple

from msgspec.structs import replace

from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.importers.families import match_signatures, match_size
from nms_onnx.importers.preprocessing.statistics import find_trained_range
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.ir import topology
from nms_onnx.ir.layers import first_convolution
from nms_onnx.ir.operators import RESIZERS
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Preprocessing

_LEAST_PATCH = 8  # the stride with which a vision transformer cuts up a picture is at least this
_DISTANCE_BINS = (1, 16, 1, 1)  # the weights that add up YOLOv8's bins


class Family(NamedTuple):
    """The ways in which a network may take photos, likeliest first."""

    forms: tuple[Preprocessing, ...]
    is_known: bool  # otherwise these are the forms of several families, or of none, and only evidence may choose


def find_family(traced: TracedModel, finding: Finding) -> Family:
    traits, own = finding.form.traits, Family(finding.preprocessings, bool(finding.preprocessings))
    may_be_another = traits.recognise and _is_from_paddle(traced)  # PP-YOLOE can return the same table as YOLOv8
    if finding.preprocessing_given or not (traits.shared_ending or may_be_another):
        return own
    matches = match_signatures({name for name, holds in _find_features(traced, finding).items() if holds})
    if not (matches or traits.shared_ending):
        return own
    usual = {replace(forms[0], may_trim=None, trim_multiple=1) for forms in matches}
    return Family(tuple(dict.fromkeys(form for forms in matches for form in forms)), len(usual) == 1)


def find_usual_size(traced: TracedModel, finding: Finding) -> tuple[int, int] | None:
    """The (width, height) at which the network's family is trained, where that is known and is not the default."""
    if not finding.form.traits.shared_ending:
        return finding.form.traits.usual_size
    return match_size({name for name, holds in _find_features(traced, finding).items() if holds})


def _find_features(traced: TracedModel, finding: Finding) -> dict[str, bool]:
    """docs/heads.md says what each means."""
    flow, head, first = Dataflow(traced), finding.head, first_convolution(traced)
    joins = [(traced.shape(x.input[0]), traced.shape(x.output[0])) for x in flow.tail if x.op_type == "Concat"]
    dense = {node.output[0] for node in flow.tail} - flow.chosen - flow.labelled
    row_width = 5 + (head.scores.classes or 1) + head.width("keypoints")
    maps = flow.values_from(node.output[0] for node in flow.convolutions)
    resizers = [node for node in flow.nodes if node.op_type in RESIZERS]
    enlarged = flow.values_from(node.output[0] for node in resizers if node.input[0] in maps)
    early = topology.upstream(traced.made_by, first.input[:1] if first else [])
    strides = [max(topology.attributes(node).get("strides", [1])) for node in flow.convolutions]
    softmaxes = [traced.shape(node.output[0]) for node in flow.nodes if node.op_type == "Softmax"]
    tables = [traced.runs[0].values.get(x.input[0], traced.stored(x.input[0])) for x in flow.tail if x.op_type == "Sub"]
    return {
        "queries": flow.has_queries,
        "needs_nms": finding.form.needs_nms,
        "background": head.scores.background != "none",
        "keypoints_or_angles": head.task.has_keypoints or head.task.rotated,
        "one_output": len(head.outputs) == 1 and "classes" in head.fields,
        "ultralytics_metadata": traced.metadata.get("author") == "Ultralytics",
        "box_and_class_rows": any(len(y) == 3 and x[1] == 4 < y[1] and x[2] > 4 for x, y in joins),
        "objectness_columns": any(traced.shape(x)[2:] == (row_width,) for x in dense),
        "exponential_sizes": any(node.op_type == "Exp" for node in flow.tail),
        "multiplied_bins": any(x.op_type == "MatMul" and traced.shape(x.input[1]) == (16, 1) for x in flow.nodes),
        "seventeen_bins": any(17 in shape for shape in softmaxes),
        "eight_bins": any({4, 8} <= set(shape) for shape in softmaxes),
        "from_cell_corners": any(x is not None and x.size > 4 and x.flat[0] == 0 < x.max() for x in tables),
        "hard_attention": any(
            x.op_type == "HardSigmoid" and traced.shape(x.input[0])[2:] == (1, 1) for x in flow.nodes
        ),
        "separable_downsampling": any(
            stride > 1 and topology.attributes(node).get("group", 1) > 1
            for node, stride in zip(flow.convolutions, strides, strict=True)
        ),
        "picks_channels": any(x.op_type == "Gather" and x.output[0] in early & traced.live for x in flow.nodes),
        "learned_upsampling": any(node.op_type == "ConvTranspose" for node in flow.nodes),
        "distance_bins": any(traced.shape(node.input[1]) == _DISTANCE_BINS for node in flow.convolutions),
        "mixed_levels": any(node.output[0] in enlarged for node in flow.convolutions),
        "patches": max(strides, default=0) >= _LEAST_PATCH,
        "resizes_input": any(node.output[0] in early for node in resizers),
        "scales_input": any(
            traced.made_by[x].op_type in ("Div", "Mul") for x in early & traced.live & traced.made_by.keys()
        ),
        "uint8_channels_last": traced.input.dtype == "uint8" and traced.input.axes.endswith("c"),
        "fractions": head.boxes.units == "fractions",
        "y_first": head.boxes.order == "yx",
        "paddle": _is_from_paddle(traced),
        **_find_layers(traced, flow),
    }


def _is_from_paddle(traced: TracedModel) -> bool:
    return "paddle" in (traced.proto.producer_name + traced.proto.graph.name).lower()


def _find_layers(traced: TracedModel, flow: Dataflow) -> dict[str, bool]:
    first, trained_range = first_convolution(traced), find_trained_range(traced)
    sigmoids = {node.output[0]: node.input[0] for node in flow.nodes if node.op_type == "Sigmoid"}
    return {
        "softmax": any(node.op_type == "Softmax" for node in flow.nodes),
        "silu": any(node.op_type == "Mul" and sigmoids.get(node.input[1]) == node.input[0] for node in flow.nodes),
        "depthwise": any(topology.attributes(node).get("group", 1) > 1 for node in flow.convolutions),
        "focus": first is not None and traced.shape(first.input[0])[1] == 4 * traced.input.channels,
        "trained_on_unit": trained_range == "unit",
        "trained_on_centred": trained_range == "centred",
    }
