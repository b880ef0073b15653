"""Giving a model new outputs, with a row for every box, and the Head that describes them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nms_onnx.importers.end2end.boxes import follow_boxes
from nms_onnx.importers.end2end.rules import OwnRules
from nms_onnx.importers.end2end.scores import DenseScores
from nms_onnx.importers.end2end.tail import Tail
from nms_onnx.importers.raw.shapes import within_unit
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import InputValue
from nms_onnx.ir.operators import RESHAPERS, SLICERS
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Boxes, Field, Head, Keypoints, Layout, Output, Prototypes, Scores
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.verification.original import RowReader

OUTPUT_PREFIX = "all_"


@dataclass(frozen=True)
class Cut:
    """A model that ended in a selection, with its new outputs and all that was found out about the old ones."""

    editor: Editor
    head: Head
    rules: OwnRules
    notes: list[str]
    removed_inputs: dict[str, InputValue]
    needs_nms: bool = False
    rows: Detections | None = None  # what the file gives for the tail's picture, which the new outputs must hold
    read: RowReader | None = None  # of the file's own outputs, where they are final rows
    unreadable: str | None = None  # why the file gives no detections to compare with
    score_step: float = 0  # to which the file rounds the scores that it returns
    kept: KeptSelection | None = None


def describe_left_out(outputs: list[str]) -> list[str]:
    return [f"left out what else the file returns in {', '.join(map(repr, outputs))}"] if outputs else []


class Part(NamedTuple):
    """Columns for every box: the tensor [B,N,w], and the first image's values [N,w]."""

    tensor: Tensor
    values: np.ndarray


class Extras(NamedTuple):
    """What the columns after the box are."""

    fields: tuple[Field, ...]  # none, or one
    keypoints: Keypoints = Keypoints()
    masks: Prototypes = Prototypes()


NO_EXTRAS = Extras(())


def as_rows(tail: Tail, tensor: Tensor, shape: tuple[int, ...], boxes: int) -> Tensor:
    """[B,N,w], from a tensor of `shape` that holds those values in that order."""
    width = int(np.prod(shape)) // tail.batch // boxes
    if shape == (tail.batch, boxes, width):
        return tensor
    if shape[:2] == (tail.batch, boxes):
        return tensor.reshape(0, 0, width)
    return tensor.reshape(tail.batch, -1, width)


def describe_extras(tail: Tail, values: np.ndarray, boxes: np.ndarray, form: Boxes) -> Extras:
    """NO_EXTRAS for `values` [N,E] that mean nothing to us, such as an embedding."""
    width = values.shape[1]
    maps = [name for name in tail.flow.outputs if name not in tail.flow.chosen and len(tail.shape(name)) == 4]
    for name in maps:
        if tail.shape(name)[1] == width:
            return Extras(("masks",), masks=Prototypes(width, name))
    if width == 1:
        return Extras(("angle",)) if form.coding == "centre" else NO_EXTRAS
    if not follow_boxes(values, boxes):
        return NO_EXTRAS
    if width % 3 == 0 and within_unit(values[:, 2::3]).all():
        return Extras(("keypoints",), Keypoints(width // 3, 3))
    return Extras(("keypoints",), Keypoints(width // 2, 2)) if width % 2 == 0 else NO_EXTRAS


def assemble(
    tail: Tail, editor: Editor, parts: list[Part], form: Boxes, scores: DenseScores, used: range, first_class: int
) -> Head:
    """`parts` are the boxes and any extras. Of the scores' columns, those `used` are the classes from `first_class`."""
    extras = describe_extras(tail, parts[1].values, parts[0].values, form) if len(parts) > 1 else NO_EXTRAS
    parts = parts if extras.fields else parts[:1]
    fields: tuple[Field, ...] = ("box", "classes", *extras.fields)
    as_they_are = first_class == 0 and len(used) == scores.classes
    joined = _find_joined(tail, scores, [part.values for part in parts]) if as_they_are else None
    if joined:
        outputs = [add_output(editor, fields, editor.tensor(joined[0]), joined[1])]
    else:
        outputs = [add_output(editor, ("box",), parts[0].tensor, "rows")]
        outputs.append(add_output(editor, ("classes",), *_class_scores(tail, editor, scores, used, first_class)))
        outputs += [add_output(editor, extras.fields, part.tensor, "rows") for part in parts[1:]]
    editor.set_outputs([*(output.names[0] for output in outputs), *filter(None, [extras.masks.prototypes])])
    formula = Scores(first_class + len(used), "sigmoid" if scores.logits else "none")
    return Head(tuple(outputs), form, scores=formula, keypoints=extras.keypoints, masks=extras.masks)


def add_output(editor: Editor, fields: tuple[Field, ...], tensor: Tensor, layout: Layout) -> Output:
    taken = {*editor.made_by, *editor.weights, *(value.name for value in editor.inputs)}
    name = topology.unused_name(OUTPUT_PREFIX + (fields[0] if len(fields) == 1 else "rows"), taken)
    editor.g.named(tensor, name)
    return Output(fields, layout, names=(name,))


def _find_joined(tail: Tail, scores: DenseScores, parts: list[np.ndarray]) -> tuple[str, Layout] | None:
    """The earliest tensor that holds box, scores and extras side by side, as an export without selection returns."""
    wanted = np.hstack([parts[0], scores.values(tail), *parts[1:]])
    found: tuple[str, Layout] | None = None
    node = tail.flow.made_by.get(scores.names[0])
    while node is not None and node.op_type in (*RESHAPERS, "Cast", *SLICERS, "Concat"):
        name = node.input[0]
        if tail.holds_floats(name) and len(tail.shape(name)) == 3:
            image = tail.values[name][0]
            if np.array_equal(image, wanted, equal_nan=True):
                found = name, "rows"
            elif np.array_equal(image.T, wanted, equal_nan=True):
                found = name, "columns"
        node = tail.flow.made_by.get(name)
    return found


def _class_scores(
    tail: Tail, editor: Editor, scores: DenseScores, used: range, first_class: int
) -> tuple[Tensor, Layout]:
    """Scores whose columns are numbered as the model numbered its classes."""
    box_axis, class_axis = (2, 1) if scores.columns else (1, 2)
    levels = []
    for name in scores.names:
        boxes = tail.size(name) // tail.batch // scores.classes
        levels.append(as_rows(tail, editor.tensor(name), tail.shape(name), scores.classes if scores.columns else boxes))
    tensor = editor.g.concat(levels, box_axis)
    if len(used) < scores.classes:
        tensor = tensor.slice(used.start, used.stop, class_axis)
    if first_class:
        before = [first_class if axis == class_axis else 0 for axis in range(3)]
        nothing = np.array(-100 if scores.logits else 0, tail.values[scores.names[0]].dtype)
        tensor = tensor.pad(before, [0, 0, 0], nothing)
    return tensor, "columns" if scores.columns else "rows"
