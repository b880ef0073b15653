"""A fixed camera's state: one float vector that holds a header, the blocks' colours, and a table of detections."""

from typing import NamedTuple

from onnx import ValueInfoProto

from nms_onnx.emit.filter import Thresholds
from nms_onnx.emit.frames import Crop
from nms_onnx.ir.builder import FLOAT, INT64, Builder, Tensor
from nms_onnx.ir.editor import declare_value
from nms_onnx.spec.fixed_camera import STATE_INPUT, STATE_OUTPUT

_MARK = 7_310_533.0  # the first value of every state, which zeros and junk do not have
_KEY = 10  # values that say which frames a state is for
_HEADER = _KEY + 3  # with the age, the number of rows and a checksum


class State(NamedTuple):
    is_due: Tensor  # bool [1]: it is too old or not valid, so that everything has to be looked at
    age: Tensor  # [1]: frames since that was done
    blocks: Tensor  # [3,h,w]: each block's colour when it was last looked at
    table: Tensor  # [n,width], whose first row is blank. It is all zeros if the state is not valid.


class StateLayout(NamedTuple):
    """The most blocks and rows that a state has room for, beside the blank row, and the values in a row."""

    blocks: int
    rows: int
    width: int

    @property
    def table_start(self) -> int:
        return _HEADER + 3 * self.blocks

    @property
    def length(self) -> int:
        return self.table_start + (self.rows + 1) * self.width

    def declare(self, name: str) -> ValueInfoProto:
        return declare_value(name, FLOAT, [self.length])

    def read(self, key: Tensor, blocks: Tensor, refresh: int) -> State:
        """The input, with blocks of the shape of `blocks`. Each test is a Less, which NaN fails on every runtime."""
        g, state = key.g, key.g.tensor(STATE_INPUT)
        age, count, checksum = (state.take([place]) for place in range(_KEY, _HEADER))
        is_same = ((state.slice(0, _KEY, 0) - key).apply("Abs") < 1e-9).cast(FLOAT).reduce("ReduceMin", 0) > 0.0
        is_ours = is_same & (age * -1.0 < 0.5) & (count * -1.0 < -0.5) & (count < self.rows + 1.5)
        stop = g.where(is_ours, count, 1.0).cast(INT64) * self.width + self.table_start
        table = state.slice(self.table_start, stop, 0).reshape(-1, self.width)
        is_valid = is_ours & ((_checksum(age, table) - checksum).apply("Abs") * 1e5 < _checksum(age, table))
        seen = state.slice(_HEADER, blocks.apply("Size").reshape(1) + _HEADER, 0)
        is_due = ~(is_valid & (age < refresh - 1.5))
        return State(is_due, age, seen.apply("Reshape", blocks.apply("Shape")), g.where(is_valid, table, 0.0))

    def write(self, key: Tensor, age: Tensor, blocks: Tensor, table: Tensor) -> None:
        """Name the output. With more rows than it has room for, it is not valid."""
        g, count = key.g, table.dim(0).cast(FLOAT)
        start = g.concat([key, age, count, _checksum(age, table), blocks.reshape(-1)], 0)
        rows = table.slice(0, self.rows + 1, 0).reshape(-1)
        packed = g.concat([start.pad([0], [self.table_start - start.dim(0)]), rows], 0)
        g.named(packed.pad([0], [self.length - packed.dim(0)]), STATE_OUTPUT)


def make_key(g: Builder, crop: Crop, thresholds: Thresholds) -> Tensor:
    """All that has to stay the same for earlier detections to hold, beside the picture."""
    geometry = g.vector(*crop.frame, *crop.origin, *crop.size, crop.turns).cast(FLOAT)
    return g.concat([[_MARK], geometry, thresholds.conf, thresholds.iou], 0)


def _checksum(age: Tensor, table: Tensor) -> Tensor:
    """[1]. The blocks need none, since a wrong one counts as changed."""
    return table.reshape(-1).apply("Abs").sum(0) + age + 1.0
