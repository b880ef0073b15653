"""The options as typed keywords. scripts/tools/write_keywords.py writes this: do not edit it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class BuildOptions(TypedDict, total=False):
    conf: float | None
    """Keep scores greater than this."""
    max_det: int | None
    """The most detections in an image."""
    classes: str | int | Iterable[str | int] | None
    """Keep only these classes."""
    class_conf: str | Mapping[Any, float] | None
    """A class's own threshold."""
    min_size: float | None
    """Ignore a box with a side shorter than this."""
    multi_label: bool | None
    """Let one box count for several classes."""
    runtime_thresholds: bool | None
    """Let the caller choose conf and iou for each run."""
    iou: float | None
    """Drop a box that overlaps a better one by more than this."""
    method: Literal["blend", "greedy", "matrix", "none", "soft"] | None
    """greedy drops such boxes, soft and matrix lower their scores, blend averages them."""
    sigma: float | None
    """For soft and matrix: a larger value lowers scores less."""
    overlap: Literal["diou", "ios", "iou"] | None
    """How overlap is measured. ios also finds a box inside a box."""
    agnostic: bool | None
    """Compare boxes of different classes too."""
    group: str | Iterable[str | int | Iterable[str | int]] | Mapping[str, Iterable[str | int]] | None
    """Classes that suppress each other. With a name, they become one class."""
    layout: Literal["flat", "packed", "tensors"] | None
    """Boxes, scores and classes apart (tensors), or as rows (packed, flat)."""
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
    """image: uint8 frames of any size in, boxes in their pixels out."""
    frame: str | int | Sequence[int] | None
    """Fix the frames' size."""
    frame_format: Literal["bgr", "bgra", "grey", "i420", "nv12", "nv21", "rgb", "rgba", "yuyv"] | None
    """How the frames hold their pixels. OpenCV's are bgr."""
    colour_space: Literal["bt601", "bt709", "jpeg"] | None
    """Of YUV frames. jpeg is Android's, with the full range."""
    padded_rows: bool | None
    """Add the input `width`, for rows that are longer than the picture."""
    rotate: Literal[90, 180, 270, "free", "off"] | None
    """Degrees clockwise that make the frames upright."""
    region: str | Sequence[float] | Sequence[Sequence[float]] | None
    """Look only in this box or polygon, in fractions of the upright frame."""
    trim_padding: bool | None
    """Spend no time on the padding around a frame. [default: on where it is safe]"""
    antialias: bool | None
    """Average pixels when shrinking by more than 2x."""
    tile: str | int | Sequence[int] | None
    """Also look in tiles of this size, for small objects."""
    tile_overlap: float | None
    """The share by which tiles overlap."""
    fixed_camera: bool | None
    """Look only where the picture changed. Pass `next_state` back as `state`."""
    refresh: int | None
    """With fixed-camera: look at everything at least every N frames."""
    crops: str | int | Sequence[int] | None
    """Also return each detection, cut from the frame at this size."""
    crop_margin: float | None
    """Widen each crop by this share of its size, on every side."""
    align: str | Sequence[float] | Sequence[Sequence[float]] | None
    """Turn and scale each crop so that its keypoints lie here."""
    size: str | int | Sequence[int] | None
    """Change the network's input size."""
    batch: int | Literal["free"] | None
    """Change its batch size."""
    masks: int | None
    """For segmentation: return each mask, S x S pixels."""
    dequantise: bool | None
    """Compute an int8 file in float. [default: where a CPU is then faster]"""
    pushdown: bool | None
    """Rewrite the network for speed, with the same results."""
    channels: Literal["bgr", "rgb"] | None
    """The channel order that it expects."""
    mean: str | float | Sequence[float] | None
    """Subtracted from pixels of 0 to 255."""
    std: str | float | Sequence[float] | None
    """Divides pixels after mean."""
    fit: Literal["letterbox", "stretch", "top-left"] | None
    """How a photo is fitted to its size."""
    pad: int | None
    """The padding's pixel value."""
