"""Proving that a freed network's coordinates still mean what they did.

No other export is at hand to compare with at a new size. But moving every grid by some pixels must move each
coordinate by those pixels, and change nothing else. That fails for coordinates that are clipped to the exported size,
and for grids that convolutions read. It also shows coordinates that are fractions of the exported size.
"""

import numpy as np

from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe, probe_feeds, run
from nms_onnx.ir.builder import FLOAT
from nms_onnx.passes.equality import is_close, tolerance_of
from nms_onnx.passes.freeing.factors import CannotResize, varies
from nms_onnx.passes.freeing.tracker import Tracker

Directions = np.ndarray  # for each value of an output: 1 if it is a fraction of the width, 2 of the height, or else 0

_STUCK = (
    "its coordinates do not simply follow its grid: they are clipped, rounded or scaled for the exported size, or the "
    "grid feeds further layers"
)


def movements(freed: Probe, shifted: Host, shift: dict[str, int]) -> dict[str, Directions]:
    """The outputs that hold fractions of the exported size. `shifted` is the network with its grids moved."""
    exported, tolerance = freed.network.size, tolerance_of(freed)
    still = next(run for run in freed.runs if run.size[0] != exported[0] and run.size[1] != exported[1])
    moved = run(shifted, shifted.session(optimise=False), probe_feeds(shifted, freed.network, still.batch, still.size))
    pixels = np.array([shift["w"], shift["h"]])
    fractions = {}
    for name in freed.outputs:
        old, new = still.values[name].astype(np.float32), moved[name].astype(np.float32)
        step = (new - old)[..., None]
        in_pixels, in_new_fractions, in_old_fractions = (
            np.isclose(step, pixels / unit, min(tolerance, 0.01), 0) for unit in (1, still.size, exported)
        )
        explained = is_close(new, old, tolerance) | (in_pixels | in_new_fractions).any(-1)
        directions = np.where(explained, 0, in_old_fractions @ np.array([1, 2]))
        if not (explained | (directions > 0)).all():
            raise CannotResize(_STUCK)
        if directions.any():
            fractions[name] = directions
    return fractions


def in_same_units(t: Tracker, fractions: dict[str, Directions]) -> None:
    """Turn fractions of the exported size into fractions of the size at hand."""
    sides = t.editor.g.vector(1, t.lengths.of_input("w"), t.lengths.of_input("h")).cast(FLOAT)
    factors = t.editor.g.op("Div", np.array([1, *t.probe.network.size], np.float32), sides)
    for name, directions in fractions.items():
        factor = factors.take(_by_column(t, name, directions)).cast(t.probe.types.get(name, FLOAT))
        t.editor.replace(name, t.editor.detach(name) * factor)


def _by_column(t: Tracker, name: str, directions: Directions) -> Directions:
    """The same for every box. A centre does not bring its width and height along, so they are taken to follow it."""
    changes = [axis for axis in range(directions.ndim) if np.diff(directions, axis=axis).any()]
    if len(changes) != 1 or varies(t.axes(name)[changes[0]]):
        raise CannotResize(_STUCK)
    columns = directions[tuple(slice(None if axis in changes else 1) for axis in range(directions.ndim))].copy()
    box = columns.reshape(-1)[np.flatnonzero(columns)[0] :][:4]
    if len(box) < 4 or sorted(box[:2]) != [1, 2]:
        raise CannotResize(_STUCK)
    if not box[2:].any():
        box[2:] = box[:2]
    return columns
