"""Bringing a file as found into the form that later steps expect, and giving it the size and batch asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from math import gcd

from onnx import ModelProto, helper, inliner, version_converter

from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import (
    declare_input,
    describe_input,
    enforce_limits,
    exported_size,
    forget_output_shapes,
    has_free_side,
)
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel, trace_model
from nms_onnx.passes.assignments import restate_assignments
from nms_onnx.passes.dequantise import dequantise
from nms_onnx.passes.dynamic_shapes.factors import CannotResize
from nms_onnx.passes.repair import recover_scores
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.passes.sizing import is_placeholder, resize_network, round_size_up, stride_of
from nms_onnx.spec.record import CONF_INPUT, IMAGE_INPUT, IOU_INPUT, OUTPUT_NAMES, PAIR_KEY
from nms_onnx.spec.settings import Settings

MIN_OPSET = 11
MIN_IR_VERSION = 6
_NEW_RESIZE_OPSET = 11


def canonicalise(found: LoadedModel, takes_frames: bool) -> LoadedModel:
    """A copy that is sorted, at opset 11 or later, and has no local functions, stale shapes or names that we use.

    Its inputs and outputs keep their order. With `takes_frames`, the name of our image input is freed too.
    """
    try:
        return run_pass(found, partial(_regularise, takes_frames=takes_frames))
    except VerificationError as error:
        raise InputError(
            f"{found.label} cannot be brought into a regular form: {error.problem}", _export_advice(MIN_OPSET)
        ) from error


def _regularise(found: LoadedModel, takes_frames: bool) -> PassResult:
    model, notes = found.proto, []
    if model.functions:
        with suppress(RuntimeError):  # they still run as calls; only pushdown stops at them
            model = inliner.inline_local_functions(model, convert_version=True)
            notes.append("inlined the model's local functions")
    editor = Editor(model)
    if editor.ir_version < MIN_IR_VERSION:
        notes.append(f"raised the IR version from {editor.ir_version} to {MIN_IR_VERSION}")
        editor.ir_version = MIN_IR_VERSION
    editor.inputs = [value for value in editor.inputs if value.name not in editor.weights]
    if listed := len(model.graph.input) - len(editor.inputs):
        notes.append(f"made {listed} weights constant that were listed as inputs")
    taken = topology.all_names(model.graph)
    for name in sorted(taken & {*OUTPUT_NAMES, CONF_INPUT, IOU_INPUT, *[IMAGE_INPUT] * takes_frames}):
        new_name = next(new for number in count(1) if (new := f"{name}_{number}") not in taken)
        editor.rename({name: new_name})
        if name != IMAGE_INPUT and any(value.name == name for value in editor.inputs):
            notes.append(f"renamed the input {name!r} to {new_name!r}")
    editor.metadata.pop(PAIR_KEY, None)  # the network that `split` wrote is a detector like any other
    forget_output_shapes(editor)
    model = editor.finish()
    raised = raise_opset(found.with_proto(model), MIN_OPSET)
    return PassResult(raised.model, [*notes, *raised.notes]) if raised else PassResult(model, notes)


def raise_opset(loaded: LoadedModel, wanted: int) -> PassResult | None:
    opset = topology.opset_of(loaded.proto)
    if opset >= wanted:
        return None
    try:
        model: ModelProto = version_converter.convert_version(loaded.proto, wanted)
    except Exception as error:  # the converter's C++ errors share no base class
        raise_if_out_of_memory(error)
        raise InputError(f"cannot raise the opset of {loaded.label}: {error}.", _export_advice(wanted)) from error
    editor = Editor(model)
    forget_output_shapes(editor)
    editor.ir_version = max(editor.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", wanted)]))
    if opset < _NEW_RESIZE_OPSET:  # it aligned corners at the top left, which the converter forgets
        for node in editor.all_nodes():
            if node.op_type == "Resize":
                editor.set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return PassResult(editor.finish(), [f"raised the opset from {opset} to {wanted}; outputs are unchanged"])


def _export_advice(opset: int) -> str:
    return f"Export it again at opset {opset} or later."


def prepare_network(canonical: LoadedModel, settings: Settings, was_freed: bool = False) -> TracedModel:
    """Trace a canonical network, and undo the quantisation and the exporters' habits that hinder later steps.

    `was_freed` says that its size, if free, was freed by us, and so holds only for multiples of its stride.
    """
    declared = describe_input(canonical.proto, settings.fixed_size)
    traced = trace_model(recover_scores(canonical), declared)
    if was_freed and traced.stride:
        runs = tuple(run for run in traced.runs if gcd(*run.size) % traced.stride == 0)
        traced = replace(traced, runs=runs or traced.runs, needs_stride=True)
    editor = Editor(traced.proto)
    declare_input(editor, traced.input)  # which fixes the axes that are declared free, but do not work as such
    if editor.inputs != list(traced.proto.graph.input):
        traced = replace(traced, proto=editor.finish())
    traced = run_pass(dequantise(traced, settings), restate_assignments)

    width, height = traced.input.size
    if is_placeholder(traced):
        with suppress(CannotResize):
            free = resize_network(traced, "free", "free" if "n" in declared.axes else None, quietly=True)
            free = free.with_note(f"freed the size and batch: the declared {width}x{height} is too small to be meant")
            return free.with_usual_size(settings.fixed_size or exported_size(traced.proto))
    may_be_free = not settings.device.needs_constant_shapes
    if settings.size is None and not traced.input.free_size and has_free_side(canonical.proto, declared):
        why: str = Message("{--size} chooses another")
        if declared.free_size and may_be_free:
            try:
                traced = resize_network(traced, size="free")
            except CannotResize as error:
                why = f"it is declared free, but {error.reason}"
        if not traced.input.free_size:
            traced = traced.with_note(Message("fixed the network's size at {}x{}; {}", width, height, why))
    if settings.batch is None and declared.batch is None and traced.input.batch and may_be_free:
        try:
            traced = resize_network(traced, batch="free")
        except CannotResize as error:
            traced = traced.with_note(f"fixed the batch at 1: it is declared free, but {error.reason}")
    return traced


def apply_size(traced: TracedModel, settings: Settings) -> TracedModel:
    """The network at the size and batch of `settings`, as far as they can be settled before padding is trimmed."""
    size, batch = settings.size, settings.batch
    enforce_limits(traced.input, settings.fixed_size, settings.fixed_batch)
    if batch not in (None, 1, traced.input.batch):
        batch = "free"  # until the last step, so that the others need not run whole batches
    if settings.input == "image" and size != "free":
        size = size or traced.input.size
        may_trim = settings.trim_padding is not False and not settings.device.needs_constant_shapes
        if may_trim and (traced.input.free_size or size != traced.input.size):
            # The size is then only the largest that a frame is given. It is fixed later, unless padding is trimmed.
            traced = resize_network(traced, "free", batch)
            return round_size_up(traced.with_usual_size(size), stride_of(traced))
    return resize_network(traced, size, batch)
