"""The outputs that a model must return for given detections, in each layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.spec.settings import Settings


class Final(NamedTuple):
    """One image's detections, best first."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    extras: np.ndarray | None
    class_scores: np.ndarray | None = None


def lay_out(images: Sequence[Final], settings: Settings) -> dict[str, np.ndarray]:
    def pad_rows(arrays: Sequence[np.ndarray], dtype: type = np.float32) -> np.ndarray:
        result: np.ndarray = np.zeros((len(arrays), settings.max_det, *arrays[0].shape[1:]), dtype)
        for image, values in enumerate(arrays):
            result[image, : len(values)] = values
        return result

    boxes, scores, classes, extras, class_scores = zip(*images, strict=True)
    beside = {} if class_scores[0] is None else {"det_class_scores": pad_rows(class_scores)}
    if settings.layout == "flat":
        rows = [np.column_stack([np.full(len(each.scores), image), *each[:3]]) for image, each in enumerate(images)]
        return {"detections": np.concatenate(rows).astype(np.float32)} | beside
    outputs = {
        "num_dets": np.array([[len(each)] for each in scores], np.int32),
        "det_boxes": pad_rows(boxes),
        "det_scores": pad_rows(scores),
        "det_classes": pad_rows(classes, np.int32),
    }
    if extras[0] is not None:
        outputs["det_keypoints" if extras[0].ndim == 3 else "det_mask_coefs"] = pad_rows(extras)
    if settings.layout == "tensors":
        return outputs | beside
    _, all_boxes, *others = outputs.values()
    columns = [all_boxes[..., :4], *others, all_boxes[..., 4:]]
    flattened = [each.reshape(len(images), settings.max_det, each[0, 0].size) for each in columns]
    return {"detections": np.concatenate(flattened, axis=2).astype(np.float32)} | beside
