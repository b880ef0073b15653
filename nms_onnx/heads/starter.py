"""A head file to start from: the model's own head where one fits, or else a template that lists its outputs."""

from typing import Any

from nms_onnx.heads.files import HeadSource, to_toml
from nms_onnx.heads.recognition import UnknownHead, recognise
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Boxes, Head, Output


def starter_head(probe: Probe, source: HeadSource | None, anchors: Any) -> tuple[str, str]:
    """The file's text, and a sentence on how far it can be trusted."""
    try:
        head = recognise(probe, source, anchors).head
        status = f"It describes the model's {head.name} head."
    except UnknownHead as unknown:
        if unknown.fitting:
            head = unknown.fitting[0].head
            status = f"It is a guess: {head.name} fits the shapes. Check its grid and coding against the training code."
        else:
            head = Head((Output(("box", "classes"), names=tuple(probe.outputs[:1])),), Boxes("corners"))
            status = "It is only a template, since no preset fits. Fill it in from the training code."
    comments = [status, "docs/heads.md explains each key. The model's outputs:"]
    comments += [f"  {name!a} {list(probe.shape(name))}" for name in probe.outputs]
    return "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in comments) + "\n" + to_toml(head), status
