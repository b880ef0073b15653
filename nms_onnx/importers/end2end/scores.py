"""Finding the scores, for every box and class, that a model ranks its detections by."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from nms_onnx.core import limits
from nms_onnx.importers.end2end.hoisting import cuts_rows, picks_rows
from nms_onnx.importers.end2end.tail import Tail, Unreadable
from nms_onnx.ir import topology
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import NMS, QUANTISERS, RESHAPERS, SLICERS
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.decode import sigmoid

Chain = list[str]  # a tensor, then each one upstream that holds the same scores

_MAXIMA = ("ReduceMax", "GlobalMaxPool")  # tf2onnx writes the first as the second
_KEEPING = (*RESHAPERS, "Cast", *QUANTISERS, *_MAXIMA)
_NO_CHANCE = -30.0  # as a logit


@dataclass(frozen=True)
class DenseScores:
    """`names` are one tensor, or one for each level, of [B,N,C] or [B,C,N]. An axis of length 1 may be missing."""

    names: tuple[str, ...]
    boxes: int
    classes: int
    columns: bool
    logits: bool

    def read(self, tail: Tail) -> np.ndarray:
        """[N,C]: the first image's probabilities."""
        values = self.values(tail).astype(np.float32)
        return sigmoid(values) if self.logits else values

    def values(self, tail: Tail) -> np.ndarray:
        """[N,C]: the first image's values, which may be logits."""
        levels = [tail.values[name].reshape(tail.batch, -1)[0] for name in self.names]
        rows = [x.reshape(self.classes, -1).T if self.columns else x.reshape(-1, self.classes) for x in levels]
        return np.concatenate(rows)

    def feeds(self, tail: Tail, scores: np.ndarray) -> Feeds:
        """Values for `names` that give the first image the probabilities `scores` [N,C], and the others none."""
        counts = [tail.size(name) // tail.batch // self.classes for name in self.names]
        feeds = {}
        for name, level in zip(self.names, np.split(scores, np.cumsum(counts)[:-1]), strict=True):
            images = np.zeros((tail.batch, level.size), np.float32)
            images[0] = (level.T if self.columns else level).ravel()
            feeds[name] = as_fed(tail, name, images)
        return feeds


def as_fed(tail: Tail, name: str, probabilities: np.ndarray) -> np.ndarray:
    """`probabilities` in the shape, type and scale of the tensor `name`."""
    like = tail.values[name]
    if are_logits(like):
        odds = np.maximum(probabilities, sigmoid(np.array(_NO_CHANCE))) / (1 - probabilities)
        probabilities = np.log(odds)
    return probabilities.reshape(like.shape).astype(like.dtype)


def are_logits(values: np.ndarray) -> bool:
    return bool((values < -1e-3).any() or (values > 1.01).any())


def score_chains(tail: Tail) -> list[Chain]:
    """One chain, or one for each level."""
    chains = [_chain(tail, name) for name in _trace_picks(tail, _find_ranked(tail))]
    chains = list({chain[-1]: chain for chain in chains}.values())
    if len(chains) > 1:  # perhaps one for each class or image, all cut from the same tensor
        wholes = [_whole(tail, chain[-1]) for chain in chains]
        if all(wholes) and len({whole[-1] for whole in wholes}) == 1:
            chains = wholes[:1]
    chains = [[name for name in chain if tail.holds_floats(name)] for chain in chains]
    return chains if all(chains) else []


def dense_scores(tail: Tail, boxes: int) -> DenseScores:
    chains = score_chains(tail)
    classes, left_over = divmod(sum(tail.size(chain[-1]) for chain in chains), tail.batch * boxes)
    if left_over or not classes:
        raise Unreadable("its scores do not come as one for each box and class")
    forms = [_form(tail, chain, classes) for chain in chains]
    if len({columns for _, columns in forms}) > 1:
        raise Unreadable("its levels lay out their scores differently")
    names = tuple(name for name, _ in forms)
    return DenseScores(names, boxes, classes, forms[0][1], are_logits(tail.values[names[0]]))


def _form(tail: Tail, chain: Chain, classes: int) -> tuple[str, bool]:
    """The earliest tensor of the chain that is a plain table, and whether its classes come first."""
    boxes = tail.size(chain[-1]) // tail.batch // classes
    for name in reversed(chain):
        for columns, shape in ((False, (tail.batch, boxes, classes)), (True, (tail.batch, classes, boxes))):
            if [size for size in tail.shape(name) if size != 1] == [size for size in shape if size != 1]:
                return name, columns
    raise Unreadable("its scores do not come as one for each box and class")


def _find_ranked(tail: Tail) -> list[str]:
    """What the NMS ranks by or, with no NMS, what the last TopK or ArgMax does."""
    ranked = []
    for chooser in tail.flow.selection_nodes:
        inside = topology.producers(list(topology.within(chooser))[1:])
        for node in topology.within(chooser):
            if node.op_type == NMS:
                ranked += sorted(topology.upstream(inside, [node.input[1]]) & tail.flow.live)
    sorters = [node.input[0] for node in tail.flow.selection_nodes if node.op_type in ("TopK", "ArgMax")]
    filters = [node.input[0] for node in tail.flow.tail if node.op_type in ("Greater", "GreaterOrEqual")]
    return ranked if tail.flow.suppressors else sorters[-1:] or filters[:1]


def _trace_picks(tail: Tail, names: list[str]) -> list[str]:
    """The tensors that the values in `names` were picked from, in order."""
    found = []
    for name in names:
        node = tail.flow.made_by.get(name)
        if node is not None and (part := _part_read(tail, node)):
            found += _trace_picks(tail, [part])
        elif name not in tail.flow.chosen or node is None:
            found.append(name)
        elif node.op_type == "Concat":
            found += _trace_picks(tail, [part for part in node.input if part in tail.flow.live])
        elif node.op_type in (*_KEEPING, *SLICERS, "TopK") or picks_rows(tail, node):
            found += _trace_picks(tail, [node.input[0]])
        else:
            raise Unreadable(f"its scores pass through {node.op_type} after the boxes are picked")
    return list(dict.fromkeys(found))


def _chain(tail: Tail, name: str) -> Chain:
    node = tail.flow.made_by.get(name)
    if node is None or name in tail.flow.body:
        return [name]
    if part := _part_read(tail, node):
        return [name, *_chain(tail, part)]
    if node.op_type in _KEEPING or (node.op_type in SLICERS and tail.size(name) == tail.size(node.input[0])):
        return [name, *_chain(tail, node.input[0])]
    if node.op_type == "Sigmoid":  # EfficientDet takes each box's best logit first
        logits = _chain(tail, node.input[0])
        is_best = any(x in tail.flow.made_by and tail.flow.made_by[x].op_type in _MAXIMA for x in logits[:-1])
        return [name, *logits] if is_best else [name]
    if masked := _find_masked_input(tail, node):
        return [name, *_chain(tail, masked)]
    whole = _whole(tail, name)  # a background column may have been cut off
    top = tail.flow.made_by.get(whole[-1]) if whole else None
    return whole if top is not None and top.op_type in ("Sigmoid", "Softmax") else [name]


def _part_read(tail: Tail, node: NodeProto) -> str | None:
    """The score, if the node reads its one column back out of rows such as Concat(box, score, class)."""
    if node.op_type not in ("Gather", "Slice") or node.input[0] not in tail.flow.labelled:
        return None
    column, join = tail.number(node.input[1]), tail.flow.made_by.get(node.input[0])
    while join is not None and (picks_rows(tail, join) or cuts_rows(tail, join)):
        join = tail.flow.made_by.get(join.input[0])
    if column is None or join is None or join.op_type != "Concat":
        return None
    widths = [tail.shape(part)[-1:] for part in join.input]
    starts = np.cumsum([0, *(width[0] for width in widths if width)])
    parts = [
        part for part, start, width in zip(join.input, starts, widths, strict=False) if (start, width) == (column, (1,))
    ]
    return parts[0] if parts else None


def _find_masked_input(tail: Tail, node: NodeProto) -> str | None:
    """The scores, if the node only blanks some of them: Where(mask, scores, 0) or scores * Cast(mask)."""
    if node.op_type == "Where" and len(live := tail.flow.live.intersection(node.input[1:])) == 1:
        return min(live)
    if node.op_type == "Mul":
        for scores, mask in (node.input, node.input[::-1]):
            cast = tail.flow.made_by.get(mask)
            if cast is not None and cast.op_type == "Cast" and tail.kind(cast.input[0]) == "b":
                return scores
    return None


def _whole(tail: Tail, name: str) -> Chain:
    """The chain of the tensor that `name` is a part of, if it is one."""
    node = tail.flow.made_by.get(name)
    is_part = node is not None and node.op_type in SLICERS and name not in tail.flow.body
    return _chain(tail, node.input[0]) if node is not None and is_part else []


def run_tail(loaded: LoadedModel, size: tuple[int, int] | None) -> Tail:
    """The model's tail, after a run at `size` where its own is free.

    A free batch may be padded to the one that the exporter ran, whose images the graph then takes one by one. The
    tail is then run at that batch.
    """
    network = describe_input(loaded.proto, size)
    tail = Tail(loaded, network)
    with suppress(Unreadable):
        shapes = [tail.shape(chain[-1]) for chain in score_chains(tail)] if network.batch is None else []
        batch = next((shape[0] for shape in shapes if len(shape) == 3), 1)
        if batch > 1:
            return Tail(loaded, network, min(batch, limits.MAX_BATCH))
    return tail
