"""What a model stores of `--cascade`: a cheap estimate of each box's best score (docs/cascade.md)."""

from nms_onnx.spec.head import Section


class Cascade(Section, frozen=True, omit_defaults=False):
    pass
