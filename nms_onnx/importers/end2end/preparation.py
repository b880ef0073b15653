"""Passes that let a model's last step show what it does."""

from functools import partial

import numpy as np
from onnx import helper

from nms_onnx.core.errors import Message
from nms_onnx.importers.end2end.dataflow import Dataflow, holds_nms
from nms_onnx.ir.builder import END
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declared_shape, required_inputs
from nms_onnx.ir.loading import LoadedModel, as_number
from nms_onnx.ir.operators import NMS, RESHAPERS
from nms_onnx.passes.repair import recover_scores
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.settings import Settings


def prepare_for_experiments(loaded: LoadedModel) -> LoadedModel:
    for rewrite in (_drop_later_layers, _fix_thresholds, _allow_no_proposals, _allow_one_row):
        loaded = run_pass(loaded, rewrite)
    return recover_scores(loaded)


def _drop_later_layers(loaded: LoadedModel) -> PassResult | None:
    """Mask R-CNN runs more layers on its final boxes, which would hide its last NMS from the experiments."""
    flow = Dataflow(loaded)
    suppressors = [node for node in flow.nodes if holds_nms(node)]
    after = flow.downstream(suppressors[-1].output if suppressors else ())
    later = flow.downstream(after & flow.layers)
    kept = [name for name in flow.outputs if name not in later]
    if not after.intersection(kept) or kept == flow.outputs:
        return None
    editor = Editor(loaded.proto)
    editor.set_outputs(kept)
    return PassResult(editor.finish())


def _fix_thresholds(loaded: LoadedModel) -> PassResult | None:
    """Where the caller feeds the NMS its cap and thresholds, our defaults take the place of those inputs."""
    flow, usual = Dataflow(loaded), Settings()
    inputs = {value.name: value for value in required_inputs(loaded.proto)}
    fed = {}
    for node in flow.tail:
        if node.op_type == NMS:
            for name, number in zip(node.input[2:], (usual.max_det, usual.iou, usual.conf), strict=False):
                while name in flow.made_by and flow.made_by[name].op_type in (*RESHAPERS, "Cast"):
                    name = flow.made_by[name].input[0]
                if name in inputs:
                    dtype = helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
                    fed[name] = np.full([1 for _ in declared_shape(inputs[name])], number, dtype)
    if not fed:
        return None
    editor = Editor(loaded.proto)
    for name, value in fed.items():
        editor.replace(name, value)
    note = Message(
        "removed the inputs {}; {--runtime-thresholds True} adds inputs for thresholds", ", ".join(map(repr, fed))
    )
    return PassResult(editor.finish(), [note], removed_inputs={x: partial(_always, fed[x]) for x in fed})


def _always(value: np.ndarray, batch: int, size: tuple[int, int]) -> np.ndarray:
    return value


def _allow_no_proposals(loaded: LoadedModel) -> PassResult | None:
    """torchvision reshapes its proposals to [N,-1], which stops the runtime on a frame that gives none."""
    flow = Dataflow(loaded)
    if not flow.has_two_stages:
        return None
    editor = Editor(loaded.proto)
    proposed = flow.downstream(name for node in flow.nodes if holds_nms(node) for name in node.output) - flow.chosen
    for node in flow.tail:
        if node.op_type == "Reshape" and proposed.issuperset(node.input):
            values, shape = (editor.tensor(name) for name in node.input)
            row = values.apply("Shape").slice(1, END, 0).apply("ReduceProd")
            stated = shape.slice(1, END, 0).apply("Abs").apply("ReduceProd")
            missing = row // editor.g.where(stated.equals(0), 1, stated)
            is_lost = shape.equals(-1) & shape.slice(0, 1, 0).equals(0)
            editor.set_input(editor.made_by[node.output[0]], 1, editor.g.where(is_lost, missing, shape))
    return PassResult(editor.finish())


def _allow_one_row(loaded: LoadedModel) -> PassResult | None:
    """Paddle2ONNX squeezes every axis of a column of the NMS's result, which stops the runtime if one box is kept."""
    flow = Dataflow(loaded)
    kept = {node.output[0] for node in flow.suppressors}
    gathers = [node for node in flow.tail if node.op_type == "Gather" and node.input[0] in kept]
    columns = {node.output[0] for node in gathers if as_number(loaded.stored(node.input[1])) is not None}
    squeezes = [x for x in flow.tail if x.op_type == "Squeeze" and columns.issuperset(x.input) and not x.attribute]
    if not squeezes:
        return None
    editor = Editor(loaded.proto)
    for node in squeezes:
        editor.replace(node.output[0], editor.tensor(node.input[0]).reshape(-1))
    return PassResult(editor.finish())
