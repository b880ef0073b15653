"""`det_masks` against the reference's masks for the model's own boxes, coefficients and prototypes."""

import numpy as np

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.masks import finished_mask
from nms_onnx.reference.preprocess import Placement
from nms_onnx.runtime.outputs import read_rows
from nms_onnx.spec.record import Record

_COMPARED = 8  # masks of each image, spread over its rows


def compare_masks(outputs: Feeds, record: Record, placement: Placement, batch: int, levels: int) -> int:
    """Returns the number of masks compared. A value may be `levels` of 255 off."""
    side, got = record.settings.masks, outputs.get("det_masks")
    assert side
    shape = (batch, record.settings.max_det, side, side)
    if got is None or got.shape != shape or got.dtype != np.uint8:
        raise VerificationError(f"the output det_masks is missing, or is not uint8 {list(shape)}.")
    compared = 0
    for image in range(batch):
        boxes, _, _, coefficients = read_rows(outputs, image, record)
        assert coefficients is not None
        if got[image, len(boxes) :].any():
            raise VerificationError(f"det_masks[{image}] is not zero after its {len(boxes)} detections.")
        for row in np.linspace(0, len(boxes) - 1, min(len(boxes), _COMPARED), dtype=int):
            expected = finished_mask(boxes[row], coefficients[row], outputs["mask_prototypes"][image], placement, side)
            gap = np.abs(got[image, row].astype(int) - expected).max()
            if gap > levels:
                raise VerificationError(f"det_masks[{image}, {row}] is up to {gap} of 255 from the reference's mask.")
            compared += 1
    return compared
