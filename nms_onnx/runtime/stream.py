"""The frames of one camera, for callers who read them themselves."""

from collections.abc import Callable, Sequence

import numpy as np

from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.photos import Photo

Carried = dict[str, np.ndarray]  # the feeds that one frame's run leaves for the next


class Stream:
    """What `Detector.stream` returns. Call it on one camera's frames in their order, from one thread at a time.

    With a `--fixed-camera` model it passes the state from each frame to the next. Other models have none to pass.
    """

    def __init__(self, detect: Callable[..., Detections]) -> None:
        self._detect, self._carried = detect, Carried()

    def __call__(
        self,
        frame: Photo,
        *,
        conf: float | None = None,
        iou: float | None = None,
        rotation: int | None = None,
        width: int | None = None,
        region: Sequence[float] | None = None,
    ) -> Detections:
        """The detections in the next frame. The arguments are those of a Detector for one photo."""
        return self._detect(frame, self._carried, conf, iou, rotation, width, region)

    def reset(self) -> None:
        """Forget the earlier frames, so that all of the next one is looked at."""
        self._carried = Carried()
