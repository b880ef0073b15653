"""Opening the labelled photos that a user names, as YOLO or COCO."""

from collections.abc import Iterable
from pathlib import Path

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.datasets.coco import read_coco
from nms_onnx.evaluation.datasets.data_yaml import read_data_yaml
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.datasets.yolo import read_yolo_labels
from nms_onnx.runtime.media.listing import as_paths
from nms_onnx.runtime.media.photos import find_photos
from nms_onnx.spec.names import read_names

Images = PathLike | Iterable[PathLike]


def open_data_set(images: Images | None, labels: PathLike | None, data: PathLike | None, split: str | None) -> DataSet:
    refuse_address(images, labels, data)
    if data is not None and images is None and labels is None:
        return read_data_yaml(_find_yaml(Path(data)), (split or "val").strip().lower())
    if data is not None or images is None or labels is None:
        raise InputError(
            Message("give the labelled photos either as {--data}, a YOLO data.yaml, or as {--images} and {--labels}.")
        )
    if split is not None:
        raise InputError(Message("{--split} chooses among the photos of {--data}. Leave it out."))
    folders, notes = as_paths(images), list[str]()
    photos, label_folder = find_photos(folders, notes), Path(labels)
    if not label_folder.is_dir():
        return read_coco(labels, photos, notes)[0]

    def list_label_folders(folder: Path) -> list[Path]:
        mirrored = [label_folder / folder.relative_to(root) for root in folders if folder.is_relative_to(root)]
        return mirrored or [label_folder]

    names_file = label_folder / "classes.txt"
    names = dict(enumerate(read_names(names_file))) if names_file.is_file() else {}
    return read_yolo_labels(label_folder, photos, list_label_folders, names, [names_file], notes)


def _find_yaml(path: Path) -> Path:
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
