"""The values that `--method blend` averages, side by side, and taking the averages apart again."""

from nms_onnx.emit.filter import with_blank_row
from nms_onnx.emit.selection.tables import Problem, Selection
from nms_onnx.ir.builder import Tensor


def blendable(problem: Problem, rows: Tensor) -> Tensor:
    """[B,n,width]: the box, then any keypoints, of `rows` [B,n]."""
    table, _, _, extras = problem.candidates
    if problem.sizes.keypoints and extras is not None:
        table = problem.g.concat([table, extras.reshape(0, -1)], 1)
    return with_blank_row(table).take(rows)


def with_blends(problem: Problem, selection: Selection, means: Tensor, rows: Tensor) -> Selection:
    """`means` are [...,width]. `rows` [B,K] number them from 1, once they are one table."""
    if not problem.sizes.keypoints:
        return selection._replace(boxes=means.reshape(-1, 4), blended_rows=rows)
    count, values = problem.sizes.keypoints
    width = 4 + count * values
    table = means.reshape(-1, width)
    keypoints = table.slice(4, width, 1).reshape(-1, count, values)
    return selection._replace(boxes=table.slice(0, 4, 1), extras=keypoints, blended_rows=rows)
