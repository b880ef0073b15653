"""The demo, start to finish: append, verify, detect, time and draw."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike, atomic_writer, make_folder, refuse_overwrite, refuse_replacing
from nms_onnx.core.timing import Timing
from nms_onnx.evaluation.speed import bench
from nms_onnx.ir.saving import check_destination
from nms_onnx.pipeline.api import append
from nms_onnx.pipeline.results import Result
from nms_onnx.reference import iou
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.draw.drawing import class_colour

SCENE_SEED = 9  # not one that the detector was trained on
SCENE_ZOOM = 2
_CELLS = 2100  # the most boxes that the detector can give
_TIMED_RUNS = 60
_MAKER = "nms-onnx demo"
_MARGIN, _HEADER = 20, 60
_PAPER, _INK, _FAINT_INK = (255, 255, 255), (28, 32, 44), (104, 110, 126)


@dataclass(frozen=True)
class Demo:
    """What the demo made and found. `raw_boxes` counts those above the threshold before suppression."""

    result: Result
    raw_boxes: int
    detections: Detections
    timings: Sequence[Timing]
    original: Path
    scene: Path
    picture: Path


def find_demo_model() -> Path:
    """The demo detector, whose folder lies inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[2]
    for folder in (package, package.parent):
        if (path := folder / "models" / "shapes.onnx").is_file():
            return path
    raise InputError("the demo detector, models/shapes.onnx, is missing. Install nms-onnx again.")


def run_demo(folder: PathLike, force: bool = False) -> Demo:
    """Run the demo in `folder`, and leave there what is needed to try the other commands."""
    model = find_demo_model()
    original, appended, scene, picture = (
        Path(folder, name) for name in (model.name, f"{model.stem}_nms.onnx", "scene.png", "before-after.png")
    )
    refuse_overwrite(original, [model])
    make_folder(folder)
    check_destination(None, appended, [model], force)
    if not force:
        refuse_replacing(original, lambda: original.read_bytes() == model.read_bytes())
        for path in (scene, picture):
            refuse_replacing(path, partial(_is_our_picture, path))
    photo = make_scene(SCENE_SEED, zoom=SCENE_ZOOM).image
    with atomic_writer(original) as stream:
        stream.write(model.read_bytes())
    _save(photo, scene)

    result = append(original, appended, images=scene, force=force)
    detections = Detector(appended, threads=1)(photo)
    # No IoU is greater than 1, so this model suppresses nothing.
    raw = Detector(append(original, iou=1, max_det=_CELLS, verify=False), threads=1)(photo)
    _save(before_and_after(photo, raw, detections), picture)

    plain = append(original, pushdown=False, verify=False)
    models = {"the detector alone": original, "with NMS": plain, "with NMS, rewritten for speed": appended}
    return Demo(result, len(raw), detections, bench(models, scene, runs=_TIMED_RUNS), original, scene, picture)


def _save(image: Image.Image, path: Path) -> None:
    with atomic_writer(path) as stream:
        notes = PngInfo()
        notes.add_text("Software", _MAKER)
        image.save(stream, "PNG", pnginfo=notes)


def _is_our_picture(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get("Software") == _MAKER
    return False


def before_and_after(photo: Image.Image, raw: Detections, final: Detections) -> Image.Image:
    panels = [
        ("Before", f"{len(raw)} raw boxes above the threshold", _stacks(photo, raw, final)),
        ("After", f"{len(final)} detections, straight from the model", final.draw(photo)),
    ]
    picture = Image.new("RGB", (2 * photo.width + 3 * _MARGIN, _HEADER + photo.height + _MARGIN), _PAPER)
    pen, large, small = ImageDraw.Draw(picture), ImageFont.load_default(28), ImageFont.load_default(21)
    for column, (title, remark, panel) in enumerate(panels):
        left, baseline = _MARGIN + column * (photo.width + _MARGIN), _HEADER - 17
        picture.paste(panel, (left, _HEADER))
        pen.text((left, baseline), title, _INK, large, anchor="ls")
        pen.text((left + large.getlength(title) + 14, baseline), remark, _FAINT_INK, small, anchor="ls")
    return picture


def _stacks(photo: Image.Image, raw: Detections, final: Detections) -> Image.Image:
    """An object's raw boxes nearly coincide. So draw each as a thin sheet of glass, and count the sheets."""
    panel = photo.copy()
    pen, font = ImageDraw.Draw(panel, "RGBA"), ImageFont.load_default(15)
    for box, number in zip(raw.boxes.round().tolist(), raw.classes.tolist(), strict=True):
        colour = class_colour(number)
        pen.rectangle(box, fill=(*colour, 6), outline=(*(channel * 3 // 4 for channel in colour), 190))
    stacks = Counter(
        int((iou(box, final.boxes) * (final.classes == number)).argmax())
        for box, number in zip(raw.boxes, raw.classes, strict=True)
    )
    for index, count in stacks.items():
        x, y = final.corners[index].mean(axis=0).round().tolist()
        pen.rounded_rectangle((x - 19, y - 11, x + 19, y + 11), 11, (*_INK, 215))
        pen.text((x, y), f"x{count}", _PAPER, font, anchor="mm")
    return panel
