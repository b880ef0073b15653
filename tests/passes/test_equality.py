"""After a TopK, two networks may differ in the order of tied rows, and in nothing else."""

import numpy as np
import pytest

from nms_onnx import VerificationError
from nms_onnx.ir.loading import load
from nms_onnx.passes.equality import compare_outputs
from tests import builders
from tests.importers.end2end import endings

ROWS = 300
RANKED = load(endings.detr_with_rows())  # its outputs follow a TopK


def ranked_rows():
    """Rows 10 and 11 tie, and so do the last two."""
    random = np.random.default_rng(0)
    scores = np.linspace(0.9, 0.01, ROWS, dtype=np.float32)
    scores[11], scores[-1] = scores[10], scores[-2]
    boxes, labels = random.uniform(0, 640, (ROWS, 4)), random.integers(0, 80, ROWS)
    return {"labels": np.float32([labels]), "boxes": np.float32([boxes]), "scores": scores[None]}


def changed(rows, change, names=("labels", "boxes", "scores")):
    outputs = ranked_rows()
    for name in names:
        outputs[name][0, rows] = change(outputs[name][0, rows])
    return outputs


TIES = {
    "tied rows swapped": changed([10, 11], lambda x: x[::-1]),
    "the last gives way to another that ties": changed([-1], lambda x: x + 7, ["labels", "boxes"]),
    "tied rows swapped, and rounded": {
        name: values * np.float32(1 if name == "labels" else 1 + 1e-5)
        for name, values in changed([10, 11], lambda x: x[::-1]).items()
    },
    "rounding": changed(slice(None), lambda x: x * (1 + 1e-5), ["boxes", "scores"]),
}
FAULTS = {
    "labels shuffled": changed(slice(None), np.random.default_rng(0).permutation, ["labels"]),
    "one label changed": changed([5], lambda x: x + 1, ["labels"]),
    "the best 30 zeroed": changed(slice(30), lambda x: x * 0),
    "one box moved": changed([200], lambda x: x + 2, ["boxes"]),
    "labels swapped without their boxes": changed([10, 11], lambda x: x[::-1], ["labels"]),
    "rows that do not tie swapped": changed([10, 50], lambda x: x[::-1]),
    "a row repeated": changed([10, 11], lambda x: x[[0, 0]]),
    "scores lowered": changed(slice(None), lambda x: x * 0.99, ["scores"]),
}


@pytest.mark.parametrize("name", TIES)
def test_ties_are_excused(name):
    compare_outputs(ranked_rows(), TIES[name], RANKED)


@pytest.mark.parametrize("name", FAULTS)
def test_nothing_else_is(name):
    with pytest.raises(VerificationError, match="holds"):
        compare_outputs(ranked_rows(), FAULTS[name], RANKED)


def test_rows_that_were_never_ranked_may_not_swap():
    rows = ranked_rows()["boxes"]
    with pytest.raises(VerificationError, match="holds"):
        compare_outputs({"output0": rows}, {"output0": rows[:, ::-1]}, load(builders.yolov8()))
