"""Whether two networks compute the same outputs, but for the rounding of floats."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from nms_onnx.base.errors import VerificationError
from nms_onnx.host.probe import Probe, Run, probe_feeds, run
from nms_onnx.ir import topology

_SIGMOID_ERROR = 2e-7  # however small its result
_LEAST_SCALE = 0.01
_MOST_RANKED_ROWS = 5000


def same_outputs(before: Probe, after: Probe) -> None:
    """Compare the outputs that both networks have, on the inputs that both were probed with, or else on a new one."""
    names = [name for name in before.outputs if name in after.outputs]
    if not names:
        raise VerificationError("the rewritten network has none of the original's outputs.")
    pairs = [(old, new) for old in before.runs for new in (*after.runs, *after.spare_runs) if _same_input(old, new)]
    for old, new in pairs:
        compare_outputs({name: old.values[name] for name in names}, new.values, before)
    if pairs:
        return
    size = after.runs[0].size if before.network.free_size else before.network.size
    batch = before.network.batch or after.network.batch or 1
    got = outputs_at(after, batch, size)
    if before.network.batch is None:  # one image will do, and every batch starts with the same one
        batch, got = 1, {name: got[name][:1] for name in names}
    expected = outputs_at(before, batch, size)
    compare_outputs({name: expected[name] for name in names}, got, before)


def _same_input(old: Run, new: Run) -> bool:
    return (old.batch, old.size) == (new.batch, new.size)


def tolerance_of(probe: Probe) -> float:
    """As a share of a value's scale."""
    return 3e-2 if TensorProto.FLOAT16 in probe.types.values() else 1e-3


def outputs_at(probe: Probe, batch: int, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """The outputs for the probe's own generated input."""
    for each in (*probe.runs, *probe.spare_runs):
        if (each.batch, each.size) == (batch, size):
            return each.values
    host = probe.host
    return run(host, host.session(optimise=False), probe_feeds(host, probe.network, batch, size))


def compare_outputs(expected: Mapping[str, np.ndarray], got: Mapping[str, np.ndarray], like: Probe) -> None:
    """Raises VerificationError. The network `like` says how precise the outputs can be."""
    tolerance = tolerance_of(like)
    for name, wanted in expected.items():
        found = got[name]
        if found.shape != wanted.shape:
            raise VerificationError(
                f"the rewritten network's output {name!r} has shape {list(found.shape)}, not {list(wanted.shape)}."
            )
        close = is_close(found, wanted, tolerance)
        if not close.all() and _follows(like, name, "Sqrt"):  # which magnifies the error of a tiny score
            close |= np.abs(found * np.abs(found) - wanted * np.abs(wanted)) < _SIGMOID_ERROR
        if not close.all() and not (_follows(like, name, "TopK") and _same_rows(found, wanted, tolerance)):
            place = tuple(int(index) for index in np.unravel_index(close.argmin(), close.shape))
            raise VerificationError(
                f"the rewritten network's output {name!r} holds {found[place]:.6g} at {list(place)}, "
                f"not {wanted[place]:.6g}."
            )


def _follows(probe: Probe, output: str, op_type: str) -> bool:
    nodes = map(probe.made_by.get, topology.upstream(probe.made_by, [output]))
    return any(node is not None and node.op_type == op_type for node in nodes)


def _same_rows(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    """Rounding reorders rows whose scores nearly tie, and changes which come last. Nearly all must still be there."""
    if wanted.ndim < 2 or not 1 < wanted.shape[1] <= _MOST_RANKED_ROWS:
        return False
    shape = (*wanted.shape[:2], -1)
    wanted, found = wanted.reshape(shape).astype(np.float32), found.reshape(shape).astype(np.float32)
    margins = tolerance * np.maximum(np.abs(wanted).max((0, 1)), _LEAST_SCALE)
    present = [
        (np.abs(rows - row) <= margins).all(1).any() for image, rows in zip(wanted, found, strict=True) for row in image
    ]
    return bool(np.mean(present) >= 0.9)


def is_close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    wanted, found = wanted.astype(np.float32, copy=False), found.astype(np.float32, copy=False)
    return np.isclose(found, wanted, 0, tolerance * _magnitudes(wanted), equal_nan=True)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """The scale of each value: the least, over the axes, of the largest magnitude at its index along that axis.

    One output may hold pixels beside tiny scores. So the scores are judged against scores, and a logit that happens
    to be near 0 against the other logits.
    """
    sizes = np.abs(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
    scale = np.asarray(sizes.max(initial=0))
    for axis, length in enumerate(sizes.shape):
        if 1 < length <= sizes.size // 8:  # a few values say little about a scale
            others = tuple(each for each in range(sizes.ndim) if each != axis)
            scale = np.minimum(scale, sizes.max(others, keepdims=True))
    return np.maximum(scale, _LEAST_SCALE)
