"""Whether two networks compute the same outputs, but for the rounding of floats."""

import numpy as np
from onnx import TensorProto

from nms_onnx.core.errors import RunError, VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import NMS
from nms_onnx.ir.running import Feeds, Runner
from nms_onnx.ir.tracing import TracedModel, infer_types, likely_sizes, noise_feeds
from nms_onnx.reference.matching import match_rows

_SIGMOID_ERROR = 2e-7  # however small its result
_LEAST_SCALE = 0.01
_MOST_RANKED_ROWS = 5000


def check_same_outputs(before: LoadedModel, after: LoadedModel) -> None:
    """Raise VerificationError unless the outputs that `after` has kept are those of `before`, on generated input."""
    if not (isinstance(before, TracedModel) and isinstance(after, TracedModel)):
        return _check_untraced(before, after)
    names = [name for name in before.outputs if name in after.outputs]
    if not names:
        raise VerificationError("the rewritten network has none of the original's outputs.")
    runs = {(run.batch, run.size): run.values for run in (*after.runs, *after.spare_runs)}
    pairs = [(old.values, runs[old.batch, old.size]) for old in before.runs if (old.batch, old.size) in runs]
    if not pairs:
        size = after.runs[0].size if before.input.free_size else before.input.size
        batch = before.input.batch or after.input.batch or 1
        got = _outputs_at(after, batch, size)
        if before.input.batch is None:  # one image will do, and every batch starts with the same one
            batch, got = 1, {name: got[name][:1] for name in names}
        pairs = [(_outputs_at(before, batch, size), got)]
    for expected, got in pairs:
        compare_outputs({name: expected[name] for name in names}, got, before)


def _check_untraced(before: LoadedModel, after: LoadedModel) -> None:
    """Run both networks at the first size that `before` takes. If it takes none, there is nothing to compare with."""
    old, new = before.proto, after.proto
    if (old.opset_import, old.graph.node, old.graph.initializer) == (
        new.opset_import,
        new.graph.node,
        new.graph.initializer,
    ):
        return
    infer_types(before)  # which refuses huge outputs
    try:
        run_before = Runner(before)
    except RunError:  # as with some wrongly declared shapes
        return
    network = describe_input(old)
    batch = network.batch or 1
    for size in likely_sizes(before, network):
        removed = {name: value(batch, size) for name, value in after.removed_inputs.items()}
        try:
            expected = run_before(noise_feeds(before, network, batch, size) | removed)
        except RunError:
            continue
        got = Runner(after)(noise_feeds(after, describe_input(new), batch, size))
        if len(got) == len(expected) and got.keys() != expected.keys():  # they have been renamed
            got = dict(zip(expected, got.values(), strict=True))
        return compare_outputs({name: expected[name] for name in got}, got, before)


def tolerance_of(model: LoadedModel) -> float:
    """How far an output may move by rounding alone, as a share of its scale."""
    kinds = model.types.values() if isinstance(model, TracedModel) else [x.data_type for x in model.weights.values()]
    return 3e-2 if TensorProto.FLOAT16 in kinds else 1e-3


def _outputs_at(traced: TracedModel, batch: int, size: tuple[int, int]) -> Feeds:
    for each in (*traced.runs, *traced.spare_runs):
        if (each.batch, each.size) == (batch, size):
            return each.values
    return Runner(traced)(noise_feeds(traced, traced.input, batch, size))


def compare_outputs(expected: Feeds, got: Feeds, like: LoadedModel) -> None:
    """Raise VerificationError at the first difference. The network `like` shows how precise the outputs can be."""
    tolerance = tolerance_of(like)
    for name, wanted in expected.items():
        if got[name].shape != wanted.shape:
            raise VerificationError(
                f"the rewritten network's output {name!r} has shape {list(got[name].shape)}, not {list(wanted.shape)}."
            )
    for name, wanted in expected.items():
        found = got[name]
        close = is_close(found, wanted, tolerance)
        if not close.all() and _follows(like, name, "Sqrt"):  # which magnifies the error of a tiny score
            close |= np.abs(found * np.abs(found) - wanted * np.abs(wanted)) < _SIGMOID_ERROR
        if close.all():
            continue
        ranked = [each for each in expected if _follows(like, each, "TopK", NMS)]
        if name not in ranked or not _differ_by_ties(name, {each: expected[each] for each in ranked}, got, tolerance):
            place = tuple(int(index) for index in np.unravel_index(close.argmin(), close.shape))
            raise VerificationError(
                f"the rewritten network's output {name!r} holds {found[place]:.6g} at {list(place)}, "
                f"not {wanted[place]:.6g}."
            )


def _follows(model: LoadedModel, output: str, *op_types: str) -> bool:
    nodes = map(model.made_by.get, topology.upstream(model.made_by, [output]))
    return any(node is not None and node.op_type in op_types for node in nodes)


def _differ_by_ties(name: str, expected: Feeds, got: Feeds, tolerance: float) -> bool:
    """Whether the outputs that share their rows with `name` differ only as rounding can make tied scores differ.

    A row is all that those outputs [B,K,...] hold for one detection. Tied rows may swap. One that ties with the last
    may also give way to another, so it alone may go without a partner.
    """
    rows = expected[name].shape[:2]
    if len(rows) < 2 or not 1 < rows[1] <= _MOST_RANKED_ROWS:
        return False
    names = [each for each in expected if expected[each].shape[:2] == rows]
    tables = (np.dstack([side[x].reshape(*rows, -1).astype(np.float32) for x in names]) for side in (expected, got))
    for wanted, found in zip(*tables, strict=True):
        is_whole = (wanted == np.rint(wanted)).all(axis=0)  # as class numbers are, which must be equal
        margins = np.where(is_whole, 0, tolerance * np.maximum(np.abs(wanted).max(axis=0), _LEAST_SCALE))
        is_lost = match_rows((np.abs(found - row) <= margins).all(axis=1) for row in wanted) < 0
        for column in np.flatnonzero(~is_whole & (np.diff(wanted, axis=0) <= 0).all(axis=0))[:1]:  # the scores
            scores = wanted[:, column]
            if not np.allclose(found[:, column], scores, tolerance, _SIGMOID_ERROR):
                return False
            is_lost &= ~np.isclose(scores, scores[-1], tolerance, _SIGMOID_ERROR)
        if is_lost.any():
            return False
    return True


def is_close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    wanted, found = (np.atleast_1d(each.astype(np.float32, copy=False)) for each in (wanted, found))
    with np.errstate(invalid="ignore"):
        close = np.abs(found - wanted) <= tolerance * _LEAST_SCALE
    rest = np.nonzero(~close)  # few, as a rule, which spares several copies of a large output
    close[rest] = np.isclose(found[rest], wanted[rest], 0, tolerance * _magnitudes(wanted, rest), equal_nan=True)
    return close


def _magnitudes(values: np.ndarray, places: tuple[np.ndarray, ...]) -> np.ndarray:
    """The scale at each of `places`: the least, over the axes, of the largest magnitude at its index along that axis.

    One output may hold pixels beside tiny scores. So the scores are judged against scores, and a logit that happens
    to be near 0 against the other logits.
    """
    sizes = np.abs(values, where=np.isfinite(values), out=np.zeros_like(values))
    scale = np.asarray(sizes.max(initial=0))
    for axis, length in enumerate(sizes.shape):
        if 1 < length <= sizes.size // 8:  # a few values say little about a scale
            others = tuple(each for each in range(sizes.ndim) if each != axis)
            scale = np.minimum(scale, sizes.max(others)[places[axis]])
    return np.maximum(scale, _LEAST_SCALE)
