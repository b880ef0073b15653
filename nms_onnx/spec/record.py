"""What a written model records about itself, as JSON under the metadata key `nms_onnx` (docs/outputs.md)."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from nms_onnx.core.errors import InputError
from nms_onnx.spec.cascade import Cascade
from nms_onnx.spec.formats import Table, migrate_table
from nms_onnx.spec.head import Head, Section
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.spec.settings import Batch, NetworkSide, Settings

KEY = "nms_onnx"
FORMAT = 3  # of the record. Head files have a number of their own.

IMAGE_INPUT, CONF_INPUT, IOU_INPUT = "image", "conf_threshold", "iou_threshold"
OUTPUT_NAMES = (
    *("num_dets", "det_boxes", "det_scores", "det_classes", "det_keypoints", "det_mask_coefs", "det_masks"),
    *("detections", "mask_prototypes", "inexact", "det_class_scores", "det_crops"),
)

_Name = Annotated[str, msgspec.Meta(min_length=1)]
NETWORK_FILE, POST_FILE = "network.onnx", "post.onnx"
PAIR_KEY = "nms_onnx_pair"  # in both files' metadata, with the same value


class NetworkInput(Section, frozen=True, omit_defaults=False):
    """The tensor that the detector itself takes. With `--input image` it lies inside the graph."""

    name: str
    axes: Literal["nchw", "nhwc", "chw", "hwc"]
    dtype: Literal["float32", "float16", "uint8"]
    channels: Annotated[int, msgspec.Meta(ge=1, le=16)]
    batch: Batch | None  # None: free
    size: tuple[NetworkSide, NetworkSide]  # (width, height): the fixed size, or the one to use where it is free
    free_size: bool
    # Where set, photos are padded only to a multiple of it, and `size` is an upper bound.
    stride: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    # Where `size` was cut to fit a region: the size that the whole frame would have been fitted into.
    whole_size: tuple[NetworkSide, NetworkSide] | None = None


class Taps(Section, frozen=True, omit_defaults=False):
    """Names of the tensors that verification reads, and of the constants that hold the thresholds."""

    conf: _Name
    iou: _Name
    class_conf: _Name | None  # per class: negative for `conf`, infinite for a class left out
    candidates: dict[str, _Name]
    min_size: _Name | None = None


class Record(Section, frozen=True, omit_defaults=False):
    format: int
    version: str
    settings: Settings
    names: tuple[str, ...] | None  # of the classes that it returns
    taps: Taps
    head: Head | None = None  # None for a model from `build`, as is `input`
    input: NetworkInput | None = None
    int8: bool = False  # by `--int8`, or restated: either way, it no longer gives the original's exact results
    cascade: Cascade | None = None
    kept: KeptSelection | None = None  # the original's own selection, where it is still inside
    may_saturate: bool = False  # it holds int8 weights from another tool, whose sums can overflow without VNNI
    revision: int = 2  # of the graph. Revision 1 keeps boxes that lie in the padding, and merges tiles by another rule.
    unmerged_names: tuple[str, ...] | None = None  # the network's own, where `--group` merges classes

    @property
    def network_names(self) -> tuple[str, ...] | None:
        return self.unmerged_names if self.settings.groups.merged else self.names

    @property
    def class_count(self) -> int:
        """How many classes a detector returns."""
        return ((self.head and self.head.scores.classes) or 1) - self.settings.groups.removed

    def with_names(self, network_names: tuple[str, ...] | None, count: int | None) -> "Record":
        """This record, for a network with `count` classes that have these names."""
        groups = self.settings.groups
        names, unmerged = groups.merge_names(network_names, count), network_names if groups.merged else None
        return msgspec.structs.replace(self, names=names, unmerged_names=unmerged)

    def __post_init__(self) -> None:
        if self.head and not (
            all(map(self.head.width, self.head.fields)) and all(out.names for out in self.head.outputs)
        ):
            raise ValueError("its head is not filled in")
        if not all(
            number.isascii() and number.isdecimal()
            for number in (*(self.settings.classes or ()), *self.settings.class_conf)
        ):
            raise ValueError("its settings do not give classes by number")
        groups = self.settings.groups
        if self.head and groups.least_classes > (self.head.scores.classes or 1):
            raise ValueError("its groups name classes that its head lacks")


def _from_format_1(stored: Table) -> Table:
    """Its graphs neither trimmed padding nor averaged pixels, and left int8 files as they were."""
    settings = msgspec.convert(stored.get("settings"), dict[str, Any])
    return stored | {"settings": settings | {"trim_padding": False, "antialias": False, "dequantise": False}}


def _from_format_2(stored: Table) -> Table:
    return stored | {"revision": 1}


_MIGRATIONS = (_from_format_1, _from_format_2)


def encode(record: Record) -> str:
    return msgspec.json.encode(record).decode()


def read_record(metadata: Mapping[str, str], label: object) -> Record:
    """The record among a model's metadata. `label` names the model in errors."""
    refuse_half(metadata, label)
    if KEY not in metadata:
        raise InputError(f"{label} was not written by nms-onnx. Run `nms-onnx append` on it first.")
    try:
        stored = msgspec.json.decode(metadata[KEY], type=dict[str, Any])
        return msgspec.convert(migrate_table(stored, _MIGRATIONS, label) | {"format": FORMAT}, Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"the {KEY} metadata of {label} is damaged: {error}. Run `nms-onnx append` on the original again."
        ) from error


def check_pair(network: Mapping[str, str], post: Mapping[str, str], folder: object) -> None:
    """Given each file's metadata."""
    if PAIR_KEY not in post or network.get(PAIR_KEY) != post[PAIR_KEY]:
        raise InputError(
            f"{NETWORK_FILE} and {POST_FILE} in {folder} do not belong together. Run `nms-onnx split` again."
        )


def refuse_half(metadata: Mapping[str, str], label: object) -> None:
    if PAIR_KEY in metadata:
        raise InputError(f"{label} is one half of what `nms-onnx split` wrote. Give the folder that holds both.")
