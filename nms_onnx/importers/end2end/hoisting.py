"""From what a model returns for the rows that it picked, to the same values for every row.

    boxes = decode(Gather(offsets, picked)) * scale      becomes      boxes = decode(offsets) * scale

Starting at the outputs leaves class offsets behind, since only the NMS reads those.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from nms_onnx.importers.end2end.tail import Tail, Unreadable
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.operators import GATHERERS, RESHAPERS, SLICERS
from nms_onnx.ir.running import Feeds, SubgraphError

_INDICES = ("NonMaxSuppression", "TopK", "NonZero", "ArgMax", "Unique", "Range", "If", "Loop")
_PADDING = ("Pad", "ScatterND", "ScatterElements")


class Table(NamedTuple):
    """A tensor on the way to an output, and its values with nothing picked."""

    name: str
    values: np.ndarray
    rerun: Callable[[Feeds], np.ndarray]  # with other values for the model's inputs


class Hoister:
    def __init__(self, tail: Tail, editor: Editor) -> None:
        self.tail, self.editor = tail, editor
        self._done: dict[str, Tensor] = {}

    def every_row(self, name: str) -> Tensor:
        if name not in self.tail.flow.chosen:
            if name in self.tail.flow.labelled:
                raise Unreadable("its class numbers cannot be undone")
            return self.editor.tensor(name)
        if name not in self._done:
            node = self.tail.flow.made_by[name]
            self._done |= dict(zip(node.output, self._redone(node), strict=True))
        return self._done[name]

    def _redone(self, node: NodeProto) -> list[Tensor]:
        if picks_rows(self.tail, node):
            return [self.every_row(node.input[0])]
        if (
            node.op_type in _INDICES
            or node.op_type in _PADDING
            or cuts_rows(self.tail, node)
            or self._joins_fields(node)
        ):
            raise Unreadable(f"its {node.op_type} cannot be undone")
        if node.op_type == "Where" and node.input[0] in self.tail.flow.live:
            raise Unreadable("it blanks some rows")
        if node.op_type == "Reshape" and self.tail.holds_floats(node.output[0]) and (shape := self._any_rows(node)):
            return [self.every_row(node.input[0]).reshape(*shape)]
        inputs = [self.every_row(name) if name else None for name in node.input]
        options = topology.attributes(node)
        is_list = node.op_type == "Concat" and options["axis"] == 0 and self.tail.holds_floats(node.output[0])
        if is_list and len({each.name for each in inputs if each is not None}) == 1:
            return [self.every_row(node.input[0])]  # each class picked from the same boxes
        return self.editor.g.op_outputs(node.op_type, len(node.output), *inputs, **options)

    def _any_rows(self, reshape: NodeProto) -> list[int] | None:
        """A stored shape, which names the number of rows that a TopK picks, with that number left open."""
        shape = self.tail.constant(reshape.input[1])
        if shape is None or reshape.input[1] in self.tail.flow.chosen or shape.min(initial=1) < 1 or not shape.size:
            return None
        return [-1 if axis == shape.argmax() else int(size) for axis, size in enumerate(shape)]

    def _joins_fields(self, node: NodeProto) -> bool:
        """Such as box, score and class. Each is found apart."""
        widths = {self.tail.shape(name)[-1:] for name in (node.input[0], node.output[0])}
        is_join = node.op_type == "Concat" and self.tail.holds_floats(node.output[0])
        return is_join and len(self.tail.shape(node.output[0])) > 1 and len(widths) > 1 and max(widths) > (4,)


def cuts_rows(tail: Tail, node: NodeProto) -> bool:
    """Whether the node keeps the first so many rows, rather than some columns or a part of a shape."""
    if node.op_type != "Slice" or node.input[0] not in tail.flow.live:
        return False
    rank = len(tail.shape(node.input[0]))
    axes = tail.constant(node.input[3]) if len(node.input) > 3 else None
    return rank < 2 or axes is None or bool((axes % rank != rank - 1).any())


def picks_rows(tail: Tail, node: NodeProto) -> bool:
    return node.op_type == "Compress" or (node.op_type in GATHERERS and node.input[1] in tail.flow.chosen)


def find_tables(tail: Tail) -> list[Table]:
    """Walk up from each output to the first tensors that can be computed for every row."""
    flow, tables = tail.flow, []
    waiting, seen = deque(flow.outputs), set()
    while waiting:
        name = waiting.popleft()
        if name in seen or name not in flow.live or name not in tail.values:
            continue
        seen.add(name)
        if tail.holds_floats(name) and (table := _table(tail, name)):
            tables.append(table)
        elif name in flow.made_by and flow.made_by[name].op_type not in (*_INDICES, "Shape"):
            node = flow.made_by[name]
            waiting += node.input[:1] if node.op_type in GATHERERS else node.input
    return tables


def _table(tail: Tail, name: str) -> Table | None:
    editor = tail.editor()
    try:
        hoisted = editor.g.op("Identity", Hoister(tail, editor).every_row(name)).name
        experiment = tail.experiment([hoisted], editor=editor)
        return Table(name, experiment({})[hoisted], lambda given: experiment(given)[hoisted])
    except (Unreadable, SubgraphError):  # the failure is the answer, as of a Reshape that only the picked rows fit
        return None


def find_batch_tensor(tail: Tail, name: str) -> str:
    """The tensor [B,N,w] that the table `name` is one image of, where there is one. Otherwise `name`."""
    shape, current = tail.shape(name), name
    while current in tail.flow.made_by and len(tail.shape(current)) < 3:
        node = tail.flow.made_by[current]
        if node.op_type not in (*RESHAPERS, "Cast", *SLICERS) or node.op_type == "Transpose":
            break
        current = node.input[0]
    while tail.shape(current)[:1] != (tail.batch,) and current in tail.flow.made_by:
        if tail.flow.made_by[current].op_type not in ("Slice", "Split"):
            break
        current = tail.flow.made_by[current].input[0]
    return current if tail.holds_floats(current) and tail.shape(current) == (tail.batch, *shape[-2:]) else name
