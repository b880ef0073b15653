"""Giving a model new outputs, with a row for every box, and the Head that describes them."""

from typing import NamedTuple

import numpy as np

from nms_onnx.finished.probing.boxes import follow_boxes
from nms_onnx.finished.probing.flow import RESHAPES
from nms_onnx.finished.probing.scores import DenseScores
from nms_onnx.finished.probing.trial import Trial
from nms_onnx.heads.sample import within_unit
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.spec.head import Boxes, Field, Head, Keypoints, Layout, Output, Prototypes, Scores

OUTPUT_PREFIX = "all_"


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


def as_rows(trial: Trial, tensor: Tensor, shape: tuple[int, ...], boxes: int) -> Tensor:
    """[B,N,w], from a tensor of `shape` that holds those values in that order."""
    width = int(np.prod(shape)) // trial.batch // boxes
    if shape == (trial.batch, boxes, width):
        return tensor
    if shape[:2] == (trial.batch, boxes):
        return tensor.reshape(0, 0, width)
    return tensor.reshape(trial.batch, -1, width)


def describe_extras(trial: Trial, values: np.ndarray, boxes: np.ndarray, form: Boxes) -> Extras:
    """NO_EXTRAS for `values` [N,E] that mean nothing to us, such as an embedding."""
    width = values.shape[1]
    maps = [name for name in trial.flow.outputs if name not in trial.flow.chosen and len(trial.shape(name)) == 4]
    for name in maps:
        if trial.shape(name)[1] == width:
            return Extras(("masks",), masks=Prototypes(width, name))
    if width == 1:
        return Extras(("angle",)) if form.coding == "centre" else NO_EXTRAS
    if not follow_boxes(values, boxes):
        return NO_EXTRAS
    if width % 3 == 0 and within_unit(values[:, 2::3]).all():
        return Extras(("keypoints",), Keypoints(width // 3, 3))
    return Extras(("keypoints",), Keypoints(width // 2, 2)) if width % 2 == 0 else NO_EXTRAS


def assemble(
    trial: Trial, editor: Editor, parts: list[Part], form: Boxes, scores: DenseScores, used: range, first_class: int
) -> Head:
    """`parts` are the boxes and any extras. Of the scores' columns, those `used` are the classes from `first_class`."""
    extras = describe_extras(trial, parts[1].values, parts[0].values, form) if len(parts) > 1 else NO_EXTRAS
    parts = parts if extras.fields else parts[:1]
    fields: tuple[Field, ...] = ("box", "classes", *extras.fields)
    as_they_are = first_class == 0 and len(used) == scores.classes
    joined = _joined(trial, scores, [part.values for part in parts]) if as_they_are else None
    if joined:
        outputs = [returned(editor, fields, editor.tensor(joined[0]), joined[1])]
    else:
        outputs = [returned(editor, ("box",), parts[0].tensor, "rows")]
        outputs.append(returned(editor, ("classes",), *_class_scores(trial, editor, scores, used, first_class)))
        outputs += [returned(editor, extras.fields, part.tensor, "rows") for part in parts[1:]]
    editor.set_outputs([*(output.names[0] for output in outputs), *filter(None, [extras.masks.prototypes])])
    formula = Scores(first_class + len(used), "sigmoid" if scores.logits else "none")
    return Head(tuple(outputs), form, scores=formula, keypoints=extras.keypoints, masks=extras.masks)


def returned(editor: Editor, fields: tuple[Field, ...], tensor: Tensor, layout: Layout) -> Output:
    taken = {*editor.made_by, *editor.weights, *(value.name for value in editor.inputs)}
    name = topology.unused_name(OUTPUT_PREFIX + (fields[0] if len(fields) == 1 else "rows"), taken)
    editor.g.named(tensor, name)
    return Output(fields, layout, names=(name,))


def _joined(trial: Trial, scores: DenseScores, parts: list[np.ndarray]) -> tuple[str, Layout] | None:
    """The earliest tensor that holds box, scores and extras side by side, as an export without selection returns."""
    wanted = np.hstack([parts[0], scores.read(trial), *parts[1:]])
    found: tuple[str, Layout] | None = None
    node = trial.flow.made_by.get(scores.names[0])
    while node is not None and node.op_type in (*RESHAPES, "Slice", "Split", "Gather", "Concat"):
        name = node.input[0]
        if trial.holds_floats(name) and len(trial.shape(name)) == 3:
            image = trial.values[name][0]
            if np.array_equal(image, wanted, equal_nan=True):
                found = name, "rows"
            elif np.array_equal(image.T, wanted, equal_nan=True):
                found = name, "columns"
        node = trial.flow.made_by.get(name)
    return found


def _class_scores(
    trial: Trial, editor: Editor, scores: DenseScores, used: range, first_class: int
) -> tuple[Tensor, Layout]:
    """Scores whose columns are numbered as the model numbered its classes."""
    box_axis, class_axis = (2, 1) if scores.columns else (1, 2)
    levels = []
    for name in scores.names:
        boxes = trial.size(name) // trial.batch // scores.classes
        levels.append(
            as_rows(trial, editor.tensor(name), trial.shape(name), scores.classes if scores.columns else boxes)
        )
    tensor = editor.g.concat(levels, box_axis)
    if len(used) < scores.classes:
        tensor = tensor.slice(used.start, used.stop, class_axis)
    if first_class:
        before = [first_class if axis == class_axis else 0 for axis in range(3)]
        nothing = np.array(-100 if scores.logits else 0, trial.values[scores.names[0]].dtype)
        tensor = tensor.pad(before, [0, 0, 0], nothing)
    return tensor, "columns" if scores.columns else "rows"
