"""Finding the scores, for every box and class, that a model ranks its detections by."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from nms_onnx.finished.probing.flow import NMS, RESHAPES, within
from nms_onnx.finished.probing.hoisting import cuts_rows, picks_rows
from nms_onnx.finished.probing.trial import Trial, Unreadable
from nms_onnx.host.probe import Feeds
from nms_onnx.host.quantised import QUANTISERS
from nms_onnx.ir import topology
from nms_onnx.reference.decode import sigmoid

Chain = list[str]  # a tensor, then each one upstream that holds the same scores

_KEEPING = (*RESHAPES, *QUANTISERS, "ReduceMax")
_NARROWING = ("Gather", "Slice", "Split")
_NO_CHANCE = -30.0  # as a logit


@dataclass(frozen=True)
class DenseScores:
    """`names` are one tensor, or one for each level, of [B,N,C] or [B,C,N]. An axis of length 1 may be missing."""

    names: tuple[str, ...]
    boxes: int
    classes: int
    columns: bool
    logits: bool

    def read(self, trial: Trial) -> np.ndarray:
        """[N,C]: the first image's values."""
        levels = [trial.values[name].reshape(trial.batch, -1)[0] for name in self.names]
        rows = [x.reshape(self.classes, -1).T if self.columns else x.reshape(-1, self.classes) for x in levels]
        return np.concatenate(rows)

    def feeds(self, trial: Trial, scores: np.ndarray) -> Feeds:
        """Values for `names` that give the first image the probabilities `scores` [N,C], and the others none."""
        counts = [trial.size(name) // trial.batch // self.classes for name in self.names]
        feeds = {}
        for name, level in zip(self.names, np.split(scores, np.cumsum(counts)[:-1]), strict=True):
            images = np.zeros((trial.batch, level.size), np.float32)
            images[0] = (level.T if self.columns else level).ravel()
            feeds[name] = as_fed(trial, name, images)
        return feeds


def as_fed(trial: Trial, name: str, probabilities: np.ndarray) -> np.ndarray:
    """`probabilities` in the shape, type and scale of the tensor `name`."""
    like = trial.values[name]
    if are_logits(like):
        odds = np.maximum(probabilities, sigmoid(np.array(_NO_CHANCE))) / (1 - probabilities)
        probabilities = np.log(odds)
    return probabilities.reshape(like.shape).astype(like.dtype)


def are_logits(values: np.ndarray) -> bool:
    return bool((values < -1e-3).any() or (values > 1.01).any())


def score_chains(trial: Trial) -> list[Chain]:
    """One chain, or one for each level."""
    chains = [_chain(trial, name) for name in _unpicked(trial, _ranked(trial))]
    chains = list({chain[-1]: chain for chain in chains}.values())
    if len(chains) > 1:  # perhaps one for each class or image, all cut from the same tensor
        wholes = [_whole(trial, chain[-1]) for chain in chains]
        if all(wholes) and len({whole[-1] for whole in wholes}) == 1:
            chains = wholes[:1]
    chains = [[name for name in chain if trial.holds_floats(name)] for chain in chains]
    return chains if all(chains) else []


def images_scored(trial: Trial) -> int:
    """A free batch may be padded to the one that the exporter ran, whose images the graph then takes one by one."""
    with suppress(Unreadable):
        for chain in score_chains(trial):
            if len(trial.shape(chain[-1])) == 3:
                return trial.shape(chain[-1])[0]
    return trial.batch


def dense_scores(trial: Trial, boxes: int) -> DenseScores:
    chains = score_chains(trial)
    classes, left_over = divmod(sum(trial.size(chain[-1]) for chain in chains), trial.batch * boxes)
    if left_over or not classes:
        raise Unreadable("its scores do not come as one for each box and class")
    forms = [_form(trial, chain, classes) for chain in chains]
    if len({columns for _, columns in forms}) > 1:
        raise Unreadable("its levels lay out their scores differently")
    names = tuple(name for name, _ in forms)
    return DenseScores(names, boxes, classes, forms[0][1], are_logits(trial.values[names[0]]))


def _form(trial: Trial, chain: Chain, classes: int) -> tuple[str, bool]:
    """The earliest tensor of the chain that is a plain table, and whether its classes come first."""
    boxes = trial.size(chain[-1]) // trial.batch // classes
    for name in reversed(chain):
        for columns, shape in ((False, (trial.batch, boxes, classes)), (True, (trial.batch, classes, boxes))):
            if [size for size in trial.shape(name) if size != 1] == [size for size in shape if size != 1]:
                return name, columns
    raise Unreadable("its scores do not come as one for each box and class")


def _ranked(trial: Trial) -> list[str]:
    """What the NMS ranks by or, with no NMS, what the last TopK or ArgMax does."""
    ranked = []
    for chooser in trial.flow.choosers:
        inside = topology.producers(list(within(chooser))[1:])
        for node in within(chooser):
            if node.op_type == NMS:
                ranked += sorted(topology.upstream(inside, [node.input[1]]) & trial.flow.live)
    sorters = [node.input[0] for node in trial.flow.choosers if node.op_type in ("TopK", "ArgMax")]
    filters = [node.input[0] for node in trial.flow.tail if node.op_type in ("Greater", "GreaterOrEqual")]
    return ranked if trial.flow.suppressors else sorters[-1:] or filters[:1]


def _unpicked(trial: Trial, names: list[str]) -> list[str]:
    """The tensors that the values in `names` were picked from, in order."""
    found = []
    for name in names:
        node = trial.flow.made_by.get(name)
        if node is not None and (part := _part_read(trial, node)):
            found += _unpicked(trial, [part])
        elif name not in trial.flow.chosen or node is None:
            found.append(name)
        elif node.op_type == "Concat":
            found += _unpicked(trial, [part for part in node.input if part in trial.flow.live])
        elif node.op_type in (*_KEEPING, *_NARROWING, "TopK") or picks_rows(trial, node):
            found += _unpicked(trial, [node.input[0]])
        else:
            raise Unreadable(f"its scores pass through {node.op_type} after the boxes are picked")
    return list(dict.fromkeys(found))


def _chain(trial: Trial, name: str) -> Chain:
    node = trial.flow.made_by.get(name)
    if node is None or name in trial.flow.body:
        return [name]
    if part := _part_read(trial, node):
        return [name, *_chain(trial, part)]
    if node.op_type in _KEEPING or (node.op_type in _NARROWING and trial.size(name) == trial.size(node.input[0])):
        return [name, *_chain(trial, node.input[0])]
    if masked := _masked_input(trial, node):
        return [name, *_chain(trial, masked)]
    whole = _whole(trial, name)  # a background column may have been cut off
    top = trial.flow.made_by.get(whole[-1]) if whole else None
    return whole if top is not None and top.op_type in ("Sigmoid", "Softmax") else [name]


def _part_read(trial: Trial, node: NodeProto) -> str | None:
    """The score, if the node reads its one column back out of rows such as Concat(box, score, class)."""
    if node.op_type not in ("Gather", "Slice") or node.input[0] not in trial.flow.labelled:
        return None
    column, join = trial.number(node.input[1]), trial.flow.made_by.get(node.input[0])
    while join is not None and (picks_rows(trial, join) or cuts_rows(trial, join)):
        join = trial.flow.made_by.get(join.input[0])
    if column is None or join is None or join.op_type != "Concat":
        return None
    widths = [trial.shape(part)[-1:] for part in join.input]
    starts = np.cumsum([0, *(width[0] for width in widths if width)])
    parts = [
        part for part, start, width in zip(join.input, starts, widths, strict=False) if (start, width) == (column, (1,))
    ]
    return parts[0] if parts else None


def _masked_input(trial: Trial, node: NodeProto) -> str | None:
    """The scores, if the node only blanks some of them: Where(mask, scores, 0) or scores * Cast(mask)."""
    if node.op_type == "Where" and len(live := trial.flow.live.intersection(node.input[1:])) == 1:
        return min(live)
    if node.op_type == "Mul":
        for scores, mask in (node.input, node.input[::-1]):
            cast = trial.flow.made_by.get(mask)
            if cast is not None and cast.op_type == "Cast" and trial.kind(cast.input[0]) == "b":
                return scores
    return None


def _whole(trial: Trial, name: str) -> Chain:
    """The chain of the tensor that `name` is a part of, if it is one."""
    node = trial.flow.made_by.get(name)
    is_part = node is not None and node.op_type in _NARROWING and name not in trial.flow.body
    return _chain(trial, node.input[0]) if node is not None and is_part else []
