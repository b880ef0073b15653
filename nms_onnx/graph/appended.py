"""The model that `append` writes: a host, and every stage joined to it."""

from collections.abc import Callable
from functools import partial

from onnx import ModelProto, TensorProto, helper

from nms_onnx import __version__
from nms_onnx.graph.decode import decode, score_bound
from nms_onnx.graph.filter import emit_thresholds
from nms_onnx.graph.image import boxes_to_source, emit_image_input, points_to_source
from nms_onnx.graph.layouts import Emitted, Shape, emit_outputs, packed_metadata
from nms_onnx.graph.priors import level_shapes
from nms_onnx.graph.reading import Extent, Reader
from nms_onnx.graph.stages import Source, attach, emit_selection
from nms_onnx.heads.fitting import level_boxes
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Builder
from nms_onnx.passes.folding import fold_static
from nms_onnx.spec import record as metadata
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings

MakeReader = Callable[[Builder, Probe, Head, Extent], Reader]


def append_nms(
    probe: Probe,
    head: Head,
    settings: Settings,
    names: tuple[str, ...] | None,
    make_reader: MakeReader = Reader,
    int8: bool = False,
) -> tuple[ModelProto, metadata.Record]:
    model, network = topology.copy_of(probe.host.proto), probe.network
    if settings.device.needs_constant_shapes:
        fold_static(model, probe)
    g = builder_for(model)
    placement = None
    if settings.input == "image" and head.preprocessing:
        with g.stage("image"):
            placement = emit_image_input(g, settings, head.preprocessing, network)
    reader = make_reader(g, probe, head, measure_extent(g, probe, head))
    rotated, classes = head.task.rotated, head.scores.classes or 1
    source = Source(
        *reader.extent[:2], classes, rotated, partial(score_bound, reader), reader.select, partial(decode, reader)
    )
    candidates, selection, taps = emit_selection(source, emit_thresholds(g, settings, classes), settings)

    declared = next(value for value in model.graph.input if value.name == network.name)
    batch = network.batch or declared.type.tensor_type.shape.dim[0].dim_param
    with g.stage("output"):
        boxes, extras = candidates.boxes, candidates.extras
        if placement:
            boxes = boxes_to_source(boxes, rotated, placement)
            extras = (
                points_to_source(extras, head.keypoints.values, placement)
                if extras is not None and head.task.has_keypoints
                else extras
            )
        outputs = emit_outputs(selection, boxes, extras, _prototypes(reader, probe), head, settings, batch)
    if placement:
        width, height = settings.frame or ("frame_width", "frame_height")
        shape = [batch, height, width, len(settings.frame_format)]
        declared.CopyFrom(helper.make_tensor_value_info(metadata.IMAGE_INPUT, TensorProto.UINT8, shape))

    record = metadata.Record(metadata.FORMAT, __version__, settings, names, taps, head, network, int8)
    entries = {}
    if settings.layout == "packed":
        ours = packed_metadata(head, network, names)
        entries = ours | {key: value for key, value in topology.metadata_of(model).items() if key == "stride"}
        entries["end2end"] = "True"
    attach(model, g, outputs, record, entries)
    return model, record


def builder_for(model: ModelProto) -> Builder:
    """A builder whose names cannot collide with the model's."""
    taken = {name.partition("/")[0] for name in topology.all_names(model.graph)}
    return Builder(topology.opset_of(model), topology.unused_name("nms", taken))


def measure_extent(g: Builder, probe: Probe, head: Head) -> Extent:
    network, image, output = probe.network, g.tensor(probe.network.name), head.outputs[0]
    with g.stage("sizes"):
        batch = network.batch or image.dim(0)
        if not network.free_size:
            return Extent(batch, sum(level_boxes(head, output, probe.runs[0])), *network.size)
        width, height = (image.dim(network.axes.index(axis)) for axis in "wh")
        # Reshaping to a grid's own count makes a size that it rounds otherwise fail, instead of decode wrongly.
        boxes = sum(columns * rows * each for columns, rows, each in level_shapes(head.grid, width, height))
        return Extent(batch, boxes if head.has_grid else -1, width, height)


def _prototypes(reader: Reader, probe: Probe) -> Emitted | None:
    name = reader.head.masks.prototypes
    if not reader.head.task.has_masks or name is None:
        return None
    sides: Shape = ["mask_height", "mask_width"] if probe.network.free_size else list(probe.shape(name)[2:])
    return Emitted(reader.as_float(name), FLOAT, [reader.head.width("masks"), *sides])
