"""Helpers that several test modules share."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import onnx

from nms_onnx import InputError
from nms_onnx.cli import main
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.loading import load
from nms_onnx.passes.canonicalise import apply_size, canonicalise, prepare_network
from nms_onnx.spec.settings import Settings
from tests.builders import Net

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "models" / "shapes.onnx"

# The zoo's detectors whose files do not settle their head.
ZOO_HEADS = {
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
    session = open_session(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, threads=1, exact_int8=True
    )
    names = [output.name for output in session.get_outputs()]
    return lambda **feeds: dict(zip(names, session.run(None, feeds), strict=True))


def saved(model, path):
    onnx.save(model, path)
    return path


def assert_proven(result, pushed=True):
    """Verification saw detections and suppression, and did not fall back to the plain graph."""
    assert result.verification.detections
    assert result.verification.suppressed
    assert not result.pushdown.fell_back, result.pushdown.summary
    assert result.pushdown.applied or not pushed, result.pushdown


def newest_opset():
    """The newest that the installed ONNX Runtime loads."""
    for opset in range(onnx.defs.onnx_opset_version(), 11, -1):
        with contextlib.suppress(InputError, ValueError):
            net = Net(opset=opset)
            runner(net.model(net.levels))
            return opset
    raise AssertionError("ONNX Runtime loads nothing")


def traced_network(model, **options):
    """Any network as an importer would hand it on, whether or not it is a detector."""
    settings = Settings(**options)
    return apply_size(prepare_network(canonicalise(load(model), settings.input == "image"), settings), settings)
