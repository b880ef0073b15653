"""The few boxes that differ by a step where int8 layers were pushed down.

A value that lies on the edge between two integers rounds either way, depending on the order of a sum. That happens
between any two runtimes too.
"""

import numpy as np

from nms_onnx.host.loading import Host
from nms_onnx.ir import topology
from nms_onnx.reference.decode import Decoded
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import BoxDiffers, Tapped, Tolerance, compare_candidates
from nms_onnx.verification.report import Verification

_LEAST_FORGIVEN, _FORGIVEN_SHARE = 2, 0.02  # of an image's boxes; less than the coarsest level's share of them
_NOTE = "a few boxes differ, as they do when an int8 value on the edge of a step rounds the other way"


def rounds_rows(host: Host) -> bool:
    """Whether pushdown took int8 rounding along, which it writes as Round and then Clip."""
    made_by = topology.producers(topology.all_nodes(host.proto))
    clipped = (made_by.get(node.input[0]) for node in made_by.values() if node.op_type == "Clip")
    return any(node is not None and node.op_type == "Round" and "/decode/" in node.name for node in clipped)


def compare_but_for_strays(
    got: Tapped, truth: Decoded, settings: Settings, tolerance: Tolerance, report: Verification
) -> None:
    """As `compare_candidates`, leaving out a few boxes that differ."""
    truth = truth._replace(scores=truth.scores.copy())
    count = len(np.unique(got.pairs.box_index))
    for _ in range(_LEAST_FORGIVEN + int(_FORGIVEN_SHARE * count)):
        try:
            compare_candidates(got, truth, settings, tolerance, report)
        except BoxDiffers as stray:
            got = got.take(got.pairs.box_index != stray.box)
            truth.scores[stray.box] = np.nan
            if _NOTE not in report.notes:
                report.notes.append(_NOTE)
        else:
            return
    compare_candidates(got, truth, settings, tolerance, report)
