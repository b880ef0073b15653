"""Helpers that several test modules share."""

from typing import NamedTuple

import onnx

from nms_onnx.cli import main
from nms_onnx.sessions import open_session

# The zoo's detectors whose files do not settle their head.
ZOO_HEADS = {
    "blazeface_128": "blazeface",
    "nanodet_m_320": "nanodet",
    "picodet_s_320": "picodet",
    "retinaface_mnet025": "retinaface",
    "ultraface_rfb320_priors": "ultraface-priors",
    "yolov5n_fp32_3heads": "yolov5-raw",
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def cli(capsys, *arguments):
    """Run the command line in this process."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return Outcome(stop.code or 0, *capsys.readouterr())
    raise AssertionError("the command line did not exit")


def runner(model):
    """A function from keyword inputs to outputs by name."""
    session = open_session(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, threads=1)
    names = [output.name for output in session.get_outputs()]
    return lambda **feeds: dict(zip(names, session.run(None, feeds), strict=True))


def saved(model, path):
    onnx.save(model, path)
    return path
