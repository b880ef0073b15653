"""COCO box AP of written models, through faster-coco-eval."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike
from nms_onnx.datasets.labels import Category, Labels, Picture, match_categories, match_photos, read_labels
from nms_onnx.datasets.results import coco_boxes
from nms_onnx.host.loading import Model, load
from nms_onnx.ir.topology import metadata_of
from nms_onnx.measure.naming import Models, by_name
from nms_onnx.media.photos import find_photos
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.intake import intake_of
from nms_onnx.runtime.sweep import sweep
from nms_onnx.spec.record import Record, read_record
from nms_onnx.verification.tapping import with_confidence

CONFIDENCE = 0.001  # AP rewards the low-scoring tail, which a threshold chosen for deployment cuts off
_SCORED_PER_PHOTO = 100

Box = tuple[str, str, Sequence[float], dict[str, Any]]  # image id, category id, COCO box, further fields


@dataclass(frozen=True)
class Accuracy:
    """Box AP in points from 0 to 100, over the categories that the model has. None: no such object is labelled."""

    name: str
    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    photos: int
    inexact: int  # photos on which a gpu or npu model reached its cap of candidates or rounds
    notes: tuple[str, ...]  # what bears on reading the figures
    skipped: tuple[str, ...]  # why each unusable photo was left out


def evaluate(
    models: Models,
    images: PathLike | Iterable[PathLike],
    labels: PathLike,
    *,
    providers: Sequence[str] | None = None,
    threads: int | None = None,
) -> list[Accuracy]:
    """The AP of each of `models` on those `images` that the COCO file `labels` lists.

    Each runs as a copy whose confidence thresholds are lowered to 0.001. Classes map to categories by name.
    """
    if not find_spec("faster_coco_eval"):
        raise InputError("measuring AP needs faster-coco-eval. Run `pip install faster-coco-eval`.")
    truth = read_labels(labels)
    pictures = match_photos(truth, find_photos(images), labels)
    # Everything that can be refused is, before the first model's long run.
    detectors = [_open(name, model, providers, threads) for name, model in by_name(models).items()]
    categories = [_categories(truth, detector) for detector in detectors]
    return [_measure(*pair, truth, pictures) for pair in zip(detectors, categories, strict=True)]


def box_ap(truth: Iterable[Box], found: Iterable[Box], images: Iterable[str]) -> list[float | None]:
    """AP, AP50, AP75, and AP for small, medium and large objects, in points, on the images with these ids."""
    from faster_coco_eval import COCO, COCOeval_faster

    # The evaluator needs whole-number ids, and takes 0 for "no match".
    image_ids = {key: number for number, key in enumerate(images, 1)}
    labelled = [box for box in truth if box[0] in image_ids]
    category_ids = {key: number for number, key in enumerate(sorted({box[1] for box in labelled}), 1)}
    if not labelled:
        raise InputError("these photos have no labelled object of the model's classes. Use other photos or labels.")

    def data_set(boxes: Iterable[Box]) -> Any:
        annotations = [
            {"id": number, "image_id": image_ids[image], "category_id": category_ids[category], "bbox": list(box)}
            | {"area": box[2] * box[3], "iscrowd": 0, **fields}
            for number, (image, category, box, fields) in enumerate(boxes, 1)
            if category in category_ids
        ]
        listed = {"images": image_ids.values(), "categories": category_ids.values()}
        return COCO({"annotations": annotations} | {key: [{"id": i} for i in ids] for key, ids in listed.items()})

    evaluation = COCOeval_faster(data_set(labelled), data_set(found), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return [100 * float(ap) if ap >= 0 else None for ap in evaluation.stats[:6]]


def labelled_boxes(truth: Labels) -> Iterator[Box]:
    for each in truth.annotations:
        fields = {"iscrowd": int(bool(each.iscrowd))} | ({"area": each.area} if each.area else {})
        yield str(each.image_id), str(each.category_id), each.bbox, fields


def _open(name: str, model: Model, providers: Sequence[str] | None, threads: int | None) -> Detector:
    host = load(model)
    record = read_record(metadata_of(host.proto), name)
    intake_of(record, name)
    if record.head and record.head.task.rotated:
        raise InputError(f"{name} finds rotated boxes, and COCO AP is for upright ones. Use `detect --json` instead.")
    lowered = with_confidence(host.proto, record, min(CONFIDENCE, record.settings.conf))
    detector = Detector(lowered.SerializeToString(), providers=providers, threads=threads, data_folder=host.data_folder)
    detector.label = name
    return detector


def _categories(truth: Labels, detector: Detector) -> dict[int, Category]:
    kept = detector.record.settings.classes
    matches = match_categories(truth, detector.record, detector.label)
    return {number: category for number, category in matches.items() if kept is None or str(number) in kept}


def _measure(
    detector: Detector, categories: Mapping[int, Category], truth: Labels, pictures: Mapping[Path, Picture]
) -> Accuracy:
    ids = {number: str(category.id) for number, category in categories.items()}
    boxes: list[Box] = []
    skipped: list[str] = []
    images, inexact = [], 0
    for photo, pixels, found in sweep(detector, list(pictures), skipped.append):
        picture, (height, width) = pictures[photo], pixels.shape[:2]
        if (picture.width or width, picture.height or height) != (width, height):
            skipped.append(
                f"{photo} is {width}x{height} once upright, but was labelled at {picture.width or width:g}x"
                f"{picture.height or height:g}. Use the photo as it was labelled, without resizing or EXIF rotation."
            )
            continue
        images.append(str(picture.id))
        inexact += found.inexact
        rows = zip(found.classes.tolist(), coco_boxes(found).tolist(), found.scores.tolist(), strict=True)
        boxes += [(images[-1], ids[number], box, {"score": score}) for number, box, score in rows if number in ids]
    if not images:
        raise InputError(f"no photo could be used. The first: {skipped[0]}")
    known = set(ids.values())
    ap, ap50, ap75, small, medium, large = box_ap((b for b in labelled_boxes(truth) if b[1] in known), boxes, images)
    notes = tuple(_notes(detector.record, truth, known, len(pictures), inexact))
    return Accuracy(detector.label, ap, ap50, ap75, small, medium, large, len(images), inexact, notes, tuple(skipped))


def _notes(record: Record, truth: Labels, known: set[str], photos: int, inexact: int) -> Iterator[str]:
    if photos < len(truth.images):
        yield f"only {photos} of the {len(truth.images)} labelled photos are present, and AP covers those."
    used = {str(each.category_id) for each in truth.annotations}
    if absent := [each.name for each in truth.categories if str(each.id) in used and str(each.id) not in known]:
        yield f"AP leaves out labelled categories that it has no class for: {len(absent)}, such as {absent[0]!r}."
    if not record.names:
        yield "it has no class names, so its classes are taken to follow the order of the category ids."
    if record.settings.max_det < _SCORED_PER_PHOTO:
        yield f"it returns at most {record.settings.max_det} detections where COCO scores 100, which can lower AP."
    if inexact:
        yield f"at confidence {CONFIDENCE} it reached its --candidates or --rounds on some photos, which can lower AP."
