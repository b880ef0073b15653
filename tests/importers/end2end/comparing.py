"""Running an original and its finished model on the same input, with none of the code under test."""

import numpy as np

from nms_onnx.runtime.media.synthetic import generate_pictures
from tests.importers.end2end.endings import SIZE
from tests.support import runner

IMAGE = (generate_pictures(1, SIZE, seed=5)[0].transpose(2, 0, 1)[None] / 255).astype(np.float32)


def detections(result, image=IMAGE):
    """[n,6+E]: box, score, class and extras, as the finished model returns them."""
    (name,) = result.inputs
    outputs = runner(result.model)(**{name: image})
    parts = [outputs[key][0] for key in ("det_boxes", "det_scores", "det_classes")]
    parts += [outputs[key][0] for key in ("det_keypoints", "det_mask_coefs") if key in outputs]
    return np.hstack([part.reshape(len(part), -1) for part in parts])[: outputs["num_dets"][0, 0]]


def assert_same_rows(ours, theirs, conf=0.0, atol=1e-3):
    theirs = theirs[theirs[:, 4] > conf]
    assert len(ours) == len(theirs) > 2
    np.testing.assert_allclose(*(rows[np.lexsort((rows[:, 5], -rows[:, 4]))] for rows in (ours, theirs)), atol=atol)


def stacked(outputs):
    """[n,6] from outputs called boxes, scores and labels."""
    return np.column_stack([outputs["boxes"].reshape(-1, 4), outputs["scores"].ravel(), outputs["labels"].ravel()])
