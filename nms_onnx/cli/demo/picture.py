"""The before/after picture: one scene twice, with the raw boxes and with the final ones."""

from collections import Counter

from PIL import Image, ImageDraw, ImageFont

from nms_onnx.reference import iou
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.draw.drawing import class_colour

_MARGIN, _HEADER = 20, 60
_PAPER, _INK, _FAINT_INK = (255, 255, 255), (28, 32, 44), (104, 110, 126)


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
