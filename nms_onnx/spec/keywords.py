"""The options as typed keywords. scripts/tools/write_keywords.py writes this: do not edit it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class BuildOptions(TypedDict, total=False):
    conf: float | None
    """Keep detections that score above this."""
    max_det: int | None
    """Return at most N detections for each image."""
    classes: str | int | Iterable[str | int] | None
    """Keep only these classes."""
    class_conf: str | Mapping[Any, float] | None
    """Give one class its own conf."""
    min_size: float | None
    """Ignore boxes with a side shorter than this many pixels."""
    multi_label: bool | None
    """Let one box count for several classes."""
    runtime_thresholds: bool | None
    """Let the caller choose conf and iou for each run."""
    iou: float | None
    """Drop a box that overlaps a better one by more than this."""
    method: Literal["blend", "greedy", "matrix", "none", "soft"] | None
    """greedy drops duplicates, soft and matrix lower their scores, blend averages them."""
    sigma: float | None
    """For soft and matrix: a larger value lowers scores less."""
    overlap: Literal["diou", "ios", "iou"] | None
    """How overlap is measured. ios also finds a box inside a box."""
    agnostic: bool | None
    """Let boxes of different classes suppress each other."""
    group: str | Iterable[str | int | Iterable[str | int]] | Mapping[str, Iterable[str | int]] | None
    """Let these classes suppress each other. With a NAME, they become one class."""
    layout: Literal["flat", "packed", "tensors"] | None
    """Return boxes, scores and classes as separate tensors, or as rows (packed, flat)."""
    class_scores: bool | None
    """Also return each detection's score for every class."""
    target: Literal["cpu", "gpu", "npu", "openvino"] | None
    """What it will run on. Phones and WASM are cpu."""
    candidates: int | None
    """For gpu and npu: how many of the best boxes go into NMS."""
    rounds: int | None
    """For gpu and npu: rounds of NMS. Crowds need more."""


class AppendOptions(BuildOptions, total=False):
    input: Literal["image", "tensor"] | None
    """With image, the model takes uint8 frames of any size, and returns boxes in their pixels."""
    frame: str | int | Sequence[int] | None
    """Take frames of this size only."""
    frame_format: Literal["bgr", "bgra", "grey", "i420", "nv12", "nv21", "rgb", "rgba", "yuyv"] | None
    """The frames' pixel format. OpenCV's is bgr."""
    colour_space: Literal["bt601", "bt709", "jpeg"] | None
    """The colour space of YUV frames. Android's is jpeg, with the full range."""
    padded_rows: bool | None
    """Add the input `width`, for rows that are longer than the picture."""
    rotate: Literal[90, 180, 270, "free", "off"] | None
    """Degrees clockwise that make the frames upright."""
    region: str | Sequence[float] | Sequence[Sequence[float]] | None
    """Look only in this box or polygon, in fractions of the upright frame."""
    trim_padding: bool | None
    """Skip the letterbox padding around a frame. [default: on where it is safe]"""
    antialias: bool | None
    """Average pixels when shrinking by more than 2x."""
    tile: str | int | Sequence[int] | None
    """Also look in tiles of this size, for small objects."""
    tile_overlap: float | None
    """The fraction by which tiles overlap."""
    fixed_camera: bool | None
    """Look only where the picture changed. Pass `next_state` back as `state`."""
    refresh: int | None
    """With fixed-camera: look at everything at least every N frames."""
    crops: str | int | Sequence[int] | None
    """Also return each detection, cut from the frame at this size."""
    crop_margin: float | None
    """Widen each crop on every side by this fraction of its size."""
    align: str | Sequence[float] | Sequence[Sequence[float]] | None
    """Turn and scale each crop so that its keypoints lie here."""
    size: str | int | Sequence[int] | None
    """Change the network's input size. Smaller is faster; free allows any."""
    batch: int | Literal["free"] | None
    """Change its batch size. free allows any."""
    masks: int | None
    """Return a finished mask of S x S pixels for each box."""
    float16: bool | None
    """Halve the file with float16 weights. On gpu, also compute in float16."""
    dequantise: bool | None
    """Compute an int8 file in float. [default: where a CPU is then faster]"""
    pushdown: bool | None
    """Rewrite the network for speed, with the same results."""
    channels: Literal["bgr", "rgb"] | None
    """The channel order that the network expects."""
    mean: str | float | Sequence[float] | None
    """Subtract this from pixel values of 0 to 255."""
    std: str | float | Sequence[float] | None
    """Then divide them by this."""
    fit: Literal["letterbox", "stretch", "top-left"] | None
    """How a photo is resized to the network's input."""
    pad: int | None
    """The pixel value of the letterbox padding."""
