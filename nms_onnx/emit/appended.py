"""The model that `append` writes: a network, and every stage joined to it."""

from collections.abc import Callable
from functools import partial

from onnx import ModelProto

from nms_onnx import __version__
from nms_onnx.emit.crops import add_crops
from nms_onnx.emit.decode import Decoded, decode, score_bound
from nms_onnx.emit.filter import emit_thresholds, gate
from nms_onnx.emit.fixed_camera import emit_camera_loop
from nms_onnx.emit.frames import declare_frame_inputs
from nms_onnx.emit.image import (
    Placement,
    boxes_to_source,
    drop_outside,
    emit_image_input,
    points_to_source,
)
from nms_onnx.emit.masks import declare_masks, emit_masks
from nms_onnx.emit.outputs import OutputTensor, Shape, emit_outputs, finish_model
from nms_onnx.emit.priors import level_shapes
from nms_onnx.emit.reading import Extent, Reader, Rows
from nms_onnx.emit.stages import Source, emit_selection
from nms_onnx.emit.tiled import emit_tile_loop
from nms_onnx.importers.raw.shapes import level_boxes
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, INT64, Builder, Dim, Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.quantisation import has_integer_layers
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.sizing import write_constants
from nms_onnx.spec import record as metadata
from nms_onnx.spec.fixed_camera import window_settings
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import VIEW_LIMIT, tile_settings

MakeReader = Callable[[Builder, TracedModel, Head, Extent], Reader]


def append_nms(
    traced: TracedModel,
    head: Head,
    settings: Settings,
    names: tuple[str, ...] | None,
    make_reader: MakeReader = Reader,
    int8: bool = False,
) -> tuple[ModelProto, metadata.Record]:
    if settings.crops:
        return add_crops(*append_nms(traced, head, settings.without_crops(), names, make_reader, int8), settings)
    outer, classes = settings, (head.scores.classes or 1) - settings.groups.removed
    settings = tile_settings(outer) if outer.tile else window_settings(outer) if outer.fixed_camera else outer
    editor, network = _editor_for(traced, settings), traced.input
    g, batch = editor.g, _batch_dimension(editor, network)
    placement = None
    if settings.input == "image":
        placement = _take_frames(editor, settings, head, network, outer)
    reader = make_reader(g, traced, head, measure_extent(g, traced, head))
    thresholds = emit_thresholds(g, settings, classes)
    with g.stage("cascade"):
        reader.screen(partial(gate, thresholds=thresholds))
    selection, taps = emit_selection(_source(reader, placement, classes), thresholds, settings)
    with g.stage("output"):
        boxes, extras = _in_frame(selection.boxes, selection.extras, head, placement)
        outputs = emit_outputs(selection, boxes, extras, _prototypes(reader, traced), head, settings, batch, classes)
    if settings.masks:
        _finish_masks(reader, settings, placement)
        outputs.append(declare_masks(settings, batch))
    record = metadata.Record(
        metadata.FORMAT,
        __version__,
        settings,
        None,
        taps,
        head,
        network,
        int8,
        may_saturate=not int8 and has_integer_layers(traced) and not traced.convolves_signed_integers,
    ).with_names(names, head.scores.classes)
    model = finish_model(editor, outputs, record)
    if has_integer_layers(traced):  # as OpenCV fuses those, it drops any node that only a branch reads
        topology.move_into_branches(model.graph)
    if outer.tile:
        return emit_tile_loop(model, record, outer)
    return emit_camera_loop(model, record, outer) if outer.fixed_camera else (model, record)


def _editor_for(traced: TracedModel, settings: Settings) -> Editor:
    editor = Editor(traced.proto, "nms")
    if settings.device.needs_constant_shapes:
        write_constants(editor, traced)
    return editor


def _batch_dimension(editor: Editor, network: NetworkInput) -> int | str:
    value = next(value for value in editor.inputs if value.name == network.name)
    return network.batch or value.type.tensor_type.shape.dim[0].dim_param


def _take_frames(editor: Editor, settings: Settings, head: Head, network: NetworkInput, outer: Settings) -> Placement:
    """Put `image` in the place of the network's own input. `outer` are the settings of any loop around this model."""
    assert head.preprocessing
    position, batch = [value.name for value in editor.inputs].index(network.name), _batch_dimension(editor, network)
    is_tile, is_window = bool(outer.tile), bool(outer.fixed_camera and network.stride and not outer.tile)
    with editor.g.stage("image"):
        tensor, placement = emit_image_input(editor.g, settings, head.preprocessing, network, is_tile, is_window)
    editor.replace(network.name, tensor)
    editor.inputs[position:position] = declare_frame_inputs(settings, batch)
    if is_tile and settings.region:
        editor.cut(VIEW_LIMIT, INT64, [2])
    return placement


def _source(reader: Reader, placement: Placement | None, classes: int) -> Source:
    rotated = reader.head.task.rotated
    bound = partial(score_bound, reader)
    points = reader.head.keypoints
    keypoints = (points.count or 0, points.values) if reader.head.task.has_keypoints else None

    def decode_rows(rows: Rows | None) -> Decoded:
        decoded = decode(reader, rows)
        return decoded if placement is None else drop_outside(decoded, rotated, placement)

    def to_results(boxes: Tensor) -> Tensor:
        return boxes if placement is None else boxes_to_source(boxes, rotated, placement)

    return Source(*reader.extent[:2], classes, rotated, bound, reader.select, decode_rows, keypoints, to_results)


def _in_frame(
    boxes: Tensor, extras: Tensor | None, head: Head, placement: Placement | None
) -> tuple[Tensor, Tensor | None]:
    if placement is None:
        return boxes, extras
    if extras is not None and head.task.has_keypoints:
        extras = points_to_source(extras, head.keypoints.values, placement)
    return boxes_to_source(boxes, head.task.rotated, placement), extras


def _finish_masks(reader: Reader, settings: Settings, placement: Placement | None) -> None:
    g, size = reader.g, (reader.extent.width, reader.extent.height)
    with g.stage("masks"):
        prototypes = g.tensor("mask_prototypes")
        cells: tuple[Dim, Dim] = prototypes.dim(3), prototypes.dim(2)
        if not reader.traced.input.free_size:
            height, width = reader.traced.shape(str(reader.head.masks.prototypes))[2:]
            cells = width, height
        placement = placement or Placement(size, size, (0, 0), size)
        g.named(emit_masks(g, settings, reader.head.masks, placement, cells), "det_masks")


def measure_extent(g: Builder, traced: TracedModel, head: Head) -> Extent:
    network, image, output = traced.input, g.tensor(traced.input.name), head.outputs[0]
    with g.stage("sizes"):
        batch = network.batch or image.dim(0)
        if not network.free_size:
            return Extent(batch, sum(level_boxes(head, output, traced.runs[0])), *network.size)
        width, height = (image.dim(network.axes.index(axis)) for axis in "wh")
        # Reshaping to a grid's own count makes a size that it rounds otherwise fail, instead of decode wrongly.
        boxes = sum(columns * rows * each for columns, rows, each in level_shapes(head.grid, width, height))
        return Extent(batch, boxes if head.has_grid else -1, width, height)


def _prototypes(reader: Reader, traced: TracedModel) -> OutputTensor | None:
    name = reader.head.masks.prototypes
    if not reader.head.task.has_masks or name is None:
        return None
    sides: Shape = ["mask_height", "mask_width"] if traced.input.free_size else list(traced.shape(name)[2:])
    return OutputTensor(reader.as_float(name), FLOAT, [reader.head.masks.count or 0, *sides])
