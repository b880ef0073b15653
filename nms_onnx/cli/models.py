"""The commands that make and check models: append, inspect, build, split, verify, mobile and triton."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nms_onnx
from nms_onnx.cli import terminal
from nms_onnx.cli.options import as_keywords, topic_option, with_options
from nms_onnx.cli.shared import note_passed_over
from nms_onnx.cli.summary import print_next_step, print_result, print_split, verification_facts
from nms_onnx.cli.terminal import JsonFlag
from nms_onnx.core.errors import FallbackWarning, InputError, Message, Option
from nms_onnx.spec.options import Topic
from nms_onnx.spec.settings import OPTIONS, SELECTION_OPTIONS, SPLIT_OPTIONS

if TYPE_CHECKING:
    from nms_onnx.evaluation.clips import ClipGain
    from nms_onnx.evaluation.gain import Gain
    from nms_onnx.pipeline.results import Result

_DEFAULT_OUTPUT = "Where to save the model. [default: MODEL_nms.onnx]"

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The detector's .onnx file.")]
Written = Annotated[Path, typer.Argument(metavar="MODEL", help="A model written by append or build.")]
Images = Annotated[
    Path | None, typer.Option(metavar="PHOTOS", help="A folder of your photos, or a video, to check the model on.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that nms-onnx did not write.")]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Save the model without checking or timing it.")]
Names = Annotated[
    str | None,
    topic_option(Topic.OUTPUTS, metavar="FILE", help="Read class names from text, JSON, data.yaml or labelmap.pbtxt."),
]
HeadName = Annotated[
    str | None,
    topic_option(
        Topic.PIXELS,
        metavar="NAME|FILE.toml",
        help="The model's family, such as yolox, or a file that describes its outputs.",
    ),
]
Anchors = Annotated[
    str | None,
    topic_option(
        Topic.PIXELS, metavar="'10x13 16x30 / ...'", help="The anchor sizes that it was trained with, in pixels."
    ),
]
Int8 = Annotated[
    Path | None,
    topic_option(
        Topic.NETWORK,
        metavar="PHOTOS",
        help="Quantise the network to 8 bits, calibrating on a folder of photos or a video.",
    ),
]
Int8Size = Annotated[
    str | None,
    topic_option(Topic.NETWORK, metavar="WxH", help="Calibrate --int8 at this size, and then change to --size."),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Read options from this file. Flags override it.")
]
Cascade = Annotated[
    str | None,
    topic_option(
        Topic.NETWORK,
        metavar="PHOTOS|off",
        help="Compute class scores only where a cheap test, fitted on these photos, may find an object.",
    ),
]


@with_options(OPTIONS)
def append(
    model: Model,
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="OUT", help=_DEFAULT_OUTPUT)] = None,
    config: Config = None,
    force: Force = False,
    images: Images = None,
    no_verify: NoVerify = False,
    as_json: JsonFlag = False,
    names: Names = None,
    head: HeadName = None,
    anchors: Anchors = None,
    int8: Int8 = None,
    int8_size: Int8Size = None,
    cascade: Cascade = None,
    **options: Any,
) -> None:
    """Make a detector return final detections, faster. Check it, and save it.

    Start with `nms-onnx append model.onnx --input image`. You can also append to a model that nms-onnx wrote. It keeps
    its options unless you change them, and `off` or a --no- flag takes one back.
    """
    output = output or str(model.parent / f"{model.stem}_nms.onnx")
    keywords: dict[str, Any] = as_keywords(options) | {
        "head": head,
        "anchors": anchors,
        "names": names,
        "images": images,
        "int8": int8,
        "int8_size": int8_size,
        "cascade": cascade,
    }
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # the summary says it
        result = nms_onnx.append(model, output, config=config, verify=not no_verify, force=force, **keywords)
    photos = images or _configured_images(config)
    speed = None if no_verify else _speed(model, result, photos)
    print_result(result, as_json, speed=speed, clip=_clip(result, photos))
    if not as_json:
        print_next_step(result)
    note_passed_over(photos, int8 if result.int8 else None, Path(cascade) if result.cascade and cascade else None)


def _configured_images(config: Path | None) -> Path | None:
    from nms_onnx.importers.config import read_config

    return next(iter(read_config(config).get("images", ())), None) if config else None


def _speed(model: Path, result: "Result", images: Path | None) -> "Gain | None":
    from nms_onnx.evaluation.gain import measure_gain

    return measure_gain(model, result, images)


def _clip(result: "Result", images: Path | None) -> "ClipGain | None":
    from nms_onnx.evaluation.clips import measure_clip

    return measure_clip(result, images)


@with_options(OPTIONS)
def inspect(
    model: Model,
    write_names: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the names of the classes that it returns, one on a line.")
    ] = None,
    write_head: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Write a description of its outputs, to edit for --head.")
    ] = None,
    write_config: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Write the options that it was made with, for --config.")
    ] = None,
    images: Images = None,
    as_json: JsonFlag = False,
    names: Names = None,
    head: HeadName = None,
    anchors: Anchors = None,
    **options: Any,
) -> None:
    """Show what a file is, and why. It writes no model."""
    keywords: dict[str, Any] = as_keywords(options) | {"head": head, "anchors": anchors, "names": names}
    if write_names:
        others = keywords | {"write_config": write_config, "images": images, "write_head": write_head}
        if given := [key for key, value in others.items() if value is not None]:
            raise InputError(Message("{--write-names} describes the file as it is. Leave out {}.", Option(given[0])))
        _print_written(write_names, nms_onnx.write_names(model, write_names), as_json)
    elif write_config:
        if given := [key for key, value in (keywords | {"write_head": write_head}).items() if value is not None]:
            raise InputError(Message("{--write-config} describes the file as it is. Leave out {}.", Option(given[0])))
        _print_written(write_config, nms_onnx.write_config(model, write_config, images=images), as_json)
    elif write_head:
        _print_written(write_head, nms_onnx.write_head(model, write_head, images=images, **keywords), as_json)
    else:
        print_result(nms_onnx.inspect(model, images=images, **keywords), as_json, detail=True)
        note_passed_over(images)


def _print_written(path: Path, summary: str, as_json: bool) -> None:
    terminal.print_json({"path": path, "summary": summary}) if as_json else terminal.say(summary)


@with_options(SELECTION_OPTIONS)
def build(
    output: Annotated[str, typer.Option("-o", "--output", metavar="OUT", help="Where to save the model.")],
    shape: Annotated[str | None, typer.Option(metavar="B,N,C", help="Fix batch, boxes and classes.")] = None,
    config: Config = None,
    force: Force = False,
    no_verify: NoVerify = False,
    as_json: JsonFlag = False,
    names: Names = None,
    **options: Any,
) -> None:
    """Write NMS alone, from boxes [B,N,4] and scores [B,N,C]."""
    keywords: dict[str, Any] = as_keywords(options) | {"names": names, "shape": shape}
    print_result(nms_onnx.build(output, config=config, verify=not no_verify, force=force, **keywords), as_json)


@with_options(SPLIT_OPTIONS)
def split(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the two files.")],
    config: Config = None,
    force: Force = False,
    images: Images = None,
    as_json: JsonFlag = False,
    names: Names = None,
    head: HeadName = None,
    anchors: Anchors = None,
    **options: Any,
) -> None:
    """Write two models for an NPU. One is the plain network, and one finishes its outputs on the CPU."""
    keywords: dict[str, Any] = as_keywords(options) | {"head": head, "anchors": anchors, "names": names}
    print_split(nms_onnx.split(model, output, images=images, config=config, force=force, **keywords), as_json)
    note_passed_over(images)


def verify(
    original: Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The detector as exported.")],
    appended: Annotated[Path, typer.Argument(metavar="APPENDED", help="What append made of it.")],
    images: Images = None,
    runtime: Annotated[str, typer.Option(metavar="onnxruntime|openvino", help="What to run on.")] = "onnxruntime",
    provider: Annotated[list[str] | None, typer.Option(metavar="NAME", help="An ONNX Runtime provider.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that an appended model finds what its original does."""
    report = nms_onnx.verify(original, appended, images=images, runtime=runtime, providers=provider or ())
    terminal.print_json(report) if as_json else terminal.print_facts(verification_facts(report))
    note_passed_over(images)


def mobile(
    model: Written,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the three files.")],
    images: Images = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Write an .ort file for phones. Beside it go its labels and its list of operators."""
    written = nms_onnx.write_mobile(model, output, images=images, force=force)
    if as_json:
        terminal.print_json(written)
    else:
        terminal.print_facts(
            [
                ("Saved", f"{written.model} ({written.model.stat().st_size / 1e6:.2f} MB)"),
                ("Saved", f"{written.operators}, with {len(written.operator_types)} types of operator"),
                *([("Saved", written.labels)] if written.labels else []),
                ("Verified", written.verified),
            ]
        )
    note_passed_over(images)


def triton(
    model: Written,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="REPOSITORY", help="The folder to add it to.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name to serve it under. [default: the file's]")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(metavar="N", help="The largest batch; 0 for none. [default: 8 where possible]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    written = nms_onnx.write_triton_repository(model, output, name=name, max_batch=max_batch)
    if as_json:
        terminal.print_json(written)
        return
    off = "off: " + written.why_unbatched if written.why_unbatched else "off"
    batching = f"dynamic, up to {written.max_batch}" if written.max_batch else off
    terminal.print_facts([("Model", written.name), ("Batching", batching), ("Wrote", written.folder)])
