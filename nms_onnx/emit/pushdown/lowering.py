"""Emitting steps as nodes: [n,columns] tables, for a set of cells or for all of them."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from nms_onnx.emit.pushdown.cells import Cells, MapSize, level_starts
from nms_onnx.emit.pushdown.steps import Step, Steps
from nms_onnx.emit.pushdown.views import Domain, Factor, Map, Stack, View, tags_of
from nms_onnx.emit.reading import largest
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor, is_one
from nms_onnx.ir.quantisation import dequantiser_of, operand_of, rounding_of

# Whether to read a step's columns from the network: given the step, those columns, and whether every cell is wanted.
Stop = Callable[[Step, np.ndarray, bool], bool]


class Lowering:
    def __init__(self, g: Builder, steps: Steps, batch: Dim, stop: Stop) -> None:
        self.g, self.steps, self.batch, self._stop = g, steps, batch, stop
        self.host_reads: set[str] = set()
        self.stops: dict[Step, bool] = {}  # where passing cells are gathered, and whether the gate made that table
        self.moved: dict[Step, set[int]] = {}  # the columns computed for the passing cells alone
        self.repeated: dict[Step, set[int]] = {}  # the columns computed again for every cell, for the gate
        self._tables: dict[tuple[Step, bytes, Cells | None], Tensor] = {}
        self._maps: dict[Map, Tensor] = {}  # a dense [B,H,W,C] tensor of each map, whose shape is cheap to ask for

    def rows(self, columns: np.ndarray, cells: Cells | None) -> Tensor:
        """[n, len(columns)] at `cells`, or at every cell."""
        owners = self.steps.owners(columns)
        table = self.g.concat([self._step_rows(step, wanted, cells) for step, wanted in owners], 1)
        held = np.concatenate([wanted + step.first for step, wanted in owners])
        return self.pick(table, _positions(columns, held), len(held))

    def largest(self, columns: np.ndarray) -> Tensor:
        """[cells, groups]: for every cell, at least the largest of each row of `columns` [groups, length], or NaN."""
        (step, wanted), *others = self.steps.owners(columns.ravel())
        if len(columns) == 1 and not others and not self._stop(step, wanted, True):
            bound = step.largest(self, wanted)
            if bound is not None:
                return bound
        if len(columns) == 1 and not others and self._is_planar(step):
            return largest(self._planes(step, wanted, None), 0).reshape(-1, 1)
        table = self.rows(columns.ravel(), None)
        if columns.shape[1] == 1:
            return table
        return largest(table.reshape(-1, columns.shape[1]), 1).reshape(-1, len(columns))

    def pick(self, table: Tensor, positions: np.ndarray, width: int) -> Tensor:
        """Some columns of `table` [n,width], by the cheapest means."""
        if (np.diff(positions) != 1).any():
            return table.take(positions, 1)
        return table if len(positions) == width else table.slice(int(positions[0]), int(positions[-1]) + 1, 1)

    def join_dense(self, stack: Stack, parts: Sequence[Tensor], width: int) -> Tensor:
        """[B x N,width] from each level's [cells, anchors x width]."""
        boxes = [
            part.reshape(self.batch, -1, level.anchors, width).transpose(0, 2, 1, 3) if level.anchors_first else part
            for part, level in zip(parts, stack.levels, strict=True)
        ]
        return self.g.concat([each.reshape(self.batch, -1, width) for each in boxes], 1).reshape(-1, width)

    def _step_rows(self, step: Step, wanted: np.ndarray, cells: Cells | None) -> Tensor:
        key, dense_key = (step, wanted.tobytes(), cells), (step, wanted.tobytes(), None)
        if key in self._tables:
            return self._tables[key]
        if cells and dense_key in self._tables and sorted(step.view.tags) == sorted(tags_of(step.view.grid)):
            self._tables[key] = self._tables[dense_key].take(cells.index)
            self.stops[step] = True
        elif step.emit is None or self._stop(step, wanted, cells is None):
            self._tables[key] = self._read(step, wanted, cells)
        else:
            self._tables[key] = step.emit(self, wanted, cells)
            emitted = self.moved if cells else self.repeated
            emitted.setdefault(step, set()).update(wanted.tolist())
        return self._tables[key]

    def _read(self, step: Step, wanted: np.ndarray, cells: Cells | None) -> Tensor:
        """The step's columns, from the tensor that the network computes."""
        assert step.tensor is not None
        if self._is_planar(step):
            return self._planes(step, wanted, cells).transpose(1, 0)
        values, to_float = self._source(step.tensor)
        table = self.table(values, step.view)
        index = self._row_index(step.view, cells)
        if index is not None:
            table = table.take(index)
        if cells and step.tensor in self.steps.traced.live:
            self.stops.setdefault(step, False)
        held = step.view.columns.ravel()
        return to_float(self.pick(table, _positions(wanted + step.first, held), len(held)))

    def _is_planar(self, step: Step) -> bool:
        """Whether to read a map channel by channel. Turning one that is fed would cost more than all the rest."""
        is_float = self.steps.traced.types.get(str(step.tensor)) == FLOAT
        return step.tensor in self.steps.fed and step.view.is_map and is_float and is_one(self.batch)

    def _planes(self, step: Step, wanted: np.ndarray, cells: Cells | None) -> Tensor:
        """[len(wanted), n]"""
        held = step.view.columns.ravel()
        planes = self.host_tensor(str(step.tensor)).reshape(len(held), -1)
        if cells:
            planes = planes.take(cells.index, 1)
        positions = _positions(wanted + step.first, held)
        return planes if np.array_equal(positions, np.arange(len(held))) else planes.take(positions, 0)

    def _source(self, name: str) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The tensor to gather `name` from, and how its rows become float32. Integers are gathered as they are."""
        traced = self.steps.traced
        node = dequantiser_of(traced, name) if name in traced.live else None
        rounding = None if node is None else rounding_of(traced, operand_of(node))
        if node is not None and rounding is not None:
            return self.host_tensor(
                node.input[0]
            ), lambda rows: (rows.cast(FLOAT) - float(rounding.zero)) * rounding.step
        values = self.host_tensor(name) if name in traced.live else self._static(name)
        return values, lambda rows: rows if traced.types.get(name) == FLOAT else rows.cast(FLOAT)

    def _row_index(self, view: View, cells: Cells | None) -> Tensor | None:
        """For each of `cells`, its row in the view's table. None where the table serves as it is."""
        if not view.tags:  # one row, which broadcasts
            return None
        grid_tags = tags_of(view.grid)
        if set(view.tags) == set(grid_tags):
            return cells.index if cells else None
        per_image = prod(self._length(view.grid, tag) for tag in grid_tags if tag != "b")
        index = cells.index if cells else self.g.arange(self.batch * per_image)
        if "b" in view.tags:  # one row for each image
            return index // per_image
        return index % per_image  # the same rows for every image

    def table(self, values: Tensor, view: View) -> Tensor:
        """A dense tensor as [cells, columns]."""
        factors = [axis[0] if axis else 1 for axis in view.axes]
        if any(len(axis) > 1 for axis in view.axes):
            factors = [factor for axis in view.axes for factor in axis]
            values = values.reshape(*(self._length(view.grid, factor) for factor in factors))
        if view.is_map and isinstance(view.grid, Map):
            # ONNX Runtime merges exactly this Transpose into the step that leaves its blocked layout.
            values = values.transpose(0, 2, 3, 1)
            self._maps.setdefault(view.grid, values)
        else:
            cell_axes = [factors.index(tag) for tag in tags_of(view.grid) if tag in factors]
            values = values.transpose(*cell_axes, *(axis for axis in range(len(factors)) if axis not in cell_axes))
        return values.reshape(-1, view.columns.size)

    def host_tensor(self, name: str) -> Tensor:
        self.host_reads.add(name)
        return self.g.tensor(name)

    def size(self, grid: Map) -> MapSize:
        if len(set(grid.height)) == len(set(grid.width)) == 1:
            return MapSize(self.batch, grid.height[0], grid.width[0])
        if grid not in self._maps:
            name = self._map_to_measure(grid)
            self.table(self._source(name)[0], self.steps.views[name])
        return MapSize(self.batch, self._maps[grid].dim(1), self._maps[grid].dim(2))

    def _map_to_measure(self, grid: Map) -> str:
        """The last map of this size that is computed anyway. A Shape inside the network would split fused layers."""
        maps = [name for name, view in self.steps.views.items() if view.grid == grid and view.is_map]
        computed = topology.upstream(self.steps.traced.made_by, self.host_reads)
        return next((name for name in reversed(maps) if name in computed), maps[0])

    def _length(self, grid: Domain, factor: Factor) -> Dim:
        if isinstance(factor, int):
            return factor
        if factor == "b":
            return self.batch
        if isinstance(grid, Map):
            return self.size(grid).height if factor == "h" else self.size(grid).width
        return level_starts(grid.levels, [self.size(level.map) for level in grid.levels])[-1]

    def _static(self, name: str) -> Tensor:
        """A tensor that depends on shapes alone, such as a grid, without keeping a deferred tensor for its shape."""
        traced, node = self.steps.traced, self.steps.traced.made_by.get(name)
        if node is None:
            return self.g.tensor(name)
        if (value := traced.constant(name)) is not None:
            return self.g.constant(value)
        if node.op_type == "Shape" and not node.attribute and (view := self.steps.views.get(node.input[0])):
            maps = [view.grid] if isinstance(view.grid, Map) else [level.map for level in view.grid.levels]
            if all(each in self._maps for each in maps):
                return self.g.vector(*(prod(self._length(view.grid, factor) for factor in axis) for axis in view.axes))
        if not traced.live.isdisjoint(topology.reads(node)) or node.domain or any(topology.subgraphs(node)):
            return self.host_tensor(name)
        inputs = [self._static(each) if each else None for each in node.input]
        outputs = self.g.op_outputs(node.op_type, len(node.output), *inputs, **topology.attributes(node))
        return outputs[list(node.output).index(name)]


def _positions(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    order = np.argsort(held)
    return order[np.searchsorted(held, wanted, sorter=order)]
