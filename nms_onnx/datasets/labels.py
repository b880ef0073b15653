"""Opening the labelled photos that a user names, as YOLO or COCO."""

import os
from collections.abc import Iterable
from pathlib import Path

from nms_onnx.base.addresses import refuse_address
from nms_onnx.base.errors import InputError, Message
from nms_onnx.base.files import PathLike
from nms_onnx.datasets import yolo
from nms_onnx.datasets.coco import read_labels
from nms_onnx.datasets.dataset import DataSet
from nms_onnx.datasets.matching import match_photos
from nms_onnx.media.photos import find_photos

Images = PathLike | Iterable[PathLike]


def open_data_set(images: Images | None, labels: PathLike | None, data: PathLike | None, split: str | None) -> DataSet:
    refuse_address(images, labels, data)
    if data is not None and images is None and labels is None:
        return yolo.read_yaml(_yaml_in(Path(data)), (split or "val").strip().lower())
    if data is not None or images is None or labels is None:
        raise InputError(
            Message("give the labelled photos either as {--data}, a YOLO data.yaml, or as {--images} and {--labels}.")
        )
    if split is not None:
        raise InputError(Message("{--split} chooses among the photos of {--data}. Leave it out."))
    folders = [Path(images)] if isinstance(images, str | os.PathLike) else [Path(each) for each in images]
    if Path(labels).is_dir():
        return yolo.read_folders(folders, Path(labels))
    listed = read_labels(labels)
    notes = list(listed.notes)
    pictures = match_photos(listed, find_photos(folders, notes), labels)
    if len(pictures) < len(listed.images):
        notes.append(f"only {len(pictures):,} of the {len(listed.images):,} labelled photos are present.")
    return DataSet(
        listed.categories,
        list(pictures),
        lambda photo, size: listed.objects(pictures[photo], photo, size),
        notes,
        listed.skipped,
        listed.has_outlines,
        listed.keypoint_count,
    )


def _yaml_in(path: Path) -> Path:
    if path.suffix.lower() == ".json":
        raise InputError(
            Message(
                "{--data} is for a YOLO data.yaml. For COCO labels such as {}, give {--images} and {--labels}.", path
            )
        )
    if not path.is_dir():
        return path
    files = [file for pattern in ("*.yaml", "*.yml") for file in path.glob(pattern)]
    files = [file for file in files if file.stem == "data"] or files
    if len(files) != 1:
        raise InputError(
            Message("{} holds {} .yaml files. Give {--data} the one that describes the data set.", path, len(files))
        )
    return files[0]
