"""A Reader that computes the head from its steps, so that the network's own copy of that work can be dropped."""

from nms_onnx.emit.pushdown.cells import StackCells, level_starts
from nms_onnx.emit.pushdown.lowering import Lowering, Stop
from nms_onnx.emit.pushdown.rules.joining import join_levels
from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import NoRule, Stack, View
from nms_onnx.emit.reading import Extent, Reader, Rows, as_rows, select_rows
from nms_onnx.ir.builder import Builder, Tensor
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Field, Head, Output


def output_views(steps: Steps, head: Head) -> tuple[dict[Output, View], dict[str, str]]:
    """The head's outputs as [B,N,width] on one stack of levels, and for each other output the reason why not."""
    views: dict[Output, View] = {}
    refusals = {}
    for output in head.outputs:
        try:
            view = _as_boxes(steps, head, output)
            if any(view.grid != other.grid for other in views.values()):
                raise NoRule("its boxes are in another order than the other outputs'")
            views[output] = view
        except NoRule as refusal:
            name = next((name for name in output.names if name not in steps.views), output.names[0])
            refusals[name] = steps.refusals.get(name, str(refusal))
    return views, refusals


def _as_boxes(steps: Steps, head: Head, output: Output) -> View:
    width = head.place(output.fields[0]).width
    levels = [
        as_rows(
            _each_anchor_whole(steps.view(name), head, output, level),
            output.layout,
            steps.batch,
            head.grid.boxes_per_cell(level),
            width,
            len(steps.shape(name)),
        )
        for level, name in enumerate(output.names)
    ]
    for view in levels:
        view.along(2)  # refuses cells among the columns
        if set(view.axes[0]) - {"b"}:
            raise NoRule("its first axis is not the batch")
    if len(levels) > 1 or not isinstance(levels[0].grid, Stack):
        return join_levels(steps, levels, 1, None)
    if set(levels[0].axes[1]) - {"n"}:
        raise NoRule("it holds several boxes for each row of its levels")
    return levels[0]


def _each_anchor_whole(view: View, head: Head, output: Output, level: int) -> View:
    """Where a cell's anchors share their classes, the view in which each has them."""
    if not output.shared_classes:
        return view
    axis = 1 if output.layout == "map" else len(view.axes) - 1
    return view.with_axis(axis, view.along(axis)[:, head.channel_order(output, level)])


class PushedReader(Reader):
    def __init__(
        self,
        g: Builder,
        traced: TracedModel,
        head: Head,
        extent: Extent,
        steps: Steps,
        views: dict[Output, View],
        stop: Stop,
    ) -> None:
        super().__init__(g, traced, head, extent)
        self.lowering, self._views = Lowering(g, steps, extent.batch, stop), views
        self._cells: dict[Rows, StackCells] = {}
        stack = next(iter(views.values())).grid
        assert isinstance(stack, Stack)
        self.stack = stack

    def _view(self, field: Field) -> View | None:
        return self._views.get(self.head.place(field).output)

    def as_float(self, name: str) -> Tensor:
        self.lowering.host_reads.add(name)
        return super().as_float(name)

    def read(self, field: Field, rows: Rows | None) -> Tensor:
        if (view := self._view(field)) is None:
            return super().read(field, rows)
        return self.lowering.rows(
            view.columns.ravel()[slice(*self.columns(field))], self._cells[rows] if rows else None
        )

    def best(self, field: Field) -> Tensor:
        if (view := self._view(field)) is None:
            return super().best(field)
        best = self.lowering.largest(view.columns.ravel()[None, slice(*self.columns(field))])
        return best.reshape(self.extent.batch, self.extent.boxes)

    def select(self, passes: Tensor) -> Rows:
        levels = self.stack.levels
        sizes = [self.lowering.size(level.map) for level in levels]
        rows = select_rows(passes, level_starts(levels, sizes)[:-1])
        self._cells[rows] = StackCells(rows, levels, sizes)
        return rows
