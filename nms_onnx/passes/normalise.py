"""Bringing a model as found into the regular form that later steps expect, and checking that against the file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count

from onnx import ModelProto, inliner

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.inputs import declare_input, describe_input, forget_output_shapes, required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.host.measuring import probe
from nms_onnx.host.probe import Probe, probe_feeds, run
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.equality import compare_outputs
from nms_onnx.passes.opset import converted
from nms_onnx.passes.repair import with_scores_recovered
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings

MIN_OPSET = 11
MIN_IR_VERSION = 6


def regular(found: Host, settings: Settings, notes: list[str]) -> Probe:
    """A probed copy: sorted, at opset 11 or later, and with no local functions, stale shapes or names of ours."""
    new_names = _names_to_free(found.proto, settings, notes)
    host = tidied(found, notes, new_names, settings.fixed_size)
    repaired = with_scores_recovered(host.proto)
    if repaired is not None:
        host = host.with_proto(repaired.model)
        notes += repaired.notes
    measured = _declared_as_measured(probe(host, describe_input(host.proto, settings.fixed_size)))
    if repaired is not None or _same_nodes_and_weights(found.proto, host.proto):
        return measured
    return _checked_against(found, measured, new_names)


def tidied(
    found: Host, notes: list[str], new_names: Mapping[str, str] = {}, size: tuple[int, int] | None = None
) -> Host:
    """The regular form, neither probed nor checked."""
    host = found.with_proto(_tidied(found.proto, new_names, size, notes))
    raised = converted(host, MIN_OPSET)
    if raised is None:
        return host
    notes += raised.notes
    return host.with_proto(raised.model)


def _names_to_free(model: ModelProto, settings: Settings, notes: list[str]) -> dict[str, str]:
    ours = {*metadata.OUTPUT_NAMES, metadata.CONF_INPUT, metadata.IOU_INPUT}
    if settings.input == "image":
        ours.add(metadata.IMAGE_INPUT)
    taken, new_names = topology.all_names(model.graph), {}
    for name in sorted(taken & ours):
        new_names[name] = next(new for number in count(1) if (new := f"{name}_{number}") not in taken)
        if name != metadata.IMAGE_INPUT and any(value.name == name for value in required_inputs(model)):
            notes.append(f"renamed the input {name!r} to {new_names[name]!r}")
    return new_names


def _tidied(
    model: ModelProto, new_names: Mapping[str, str], size: tuple[int, int] | None, notes: list[str]
) -> ModelProto:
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
    declare_input(editor, describe_input(model, size))
    forget_output_shapes(editor)
    editor.rename(new_names)
    return editor.finish()


def _declared_as_measured(measured: Probe) -> Probe:
    """With the axes fixed that are declared free but do not work as such."""
    declared, network = describe_input(measured.host.proto), measured.network
    if (declared.batch, declared.free_size) == (network.batch, network.free_size):
        return measured
    editor = Editor(measured.host.proto)
    declare_input(editor, network)
    return replace(measured, host=measured.host.with_proto(editor.finish()))


def _same_nodes_and_weights(found: ModelProto, tidied: ModelProto) -> bool:
    """Then the copy is the file as found, and there is nothing to learn from running both."""
    return (
        found.opset_import == tidied.opset_import
        and found.graph.node == tidied.graph.node
        and found.graph.initializer == tidied.graph.initializer
    )


def _checked_against(found: Host, measured: Probe, new_names: dict[str, str]) -> Probe:
    first, old_names = measured.runs[0], {new: old for old, new in new_names.items()}
    feeds = probe_feeds(measured.host, measured.network, first.batch, first.size)
    feeds = {old_names.get(name, name): value for name, value in feeds.items()}
    try:
        results = run(found, found.session(optimise=False), feeds)
    except InputError:
        return measured  # as found it does not run at all, as with some wrongly declared shapes
    expected = {new_names.get(name, name): value for name, value in results.items()}
    try:
        compare_outputs(expected, first.values, measured)
    except VerificationError as error:
        raise InputError(
            f"{found.label} cannot be brought into a regular form: {error} "
            f"Export it again at opset {MIN_OPSET} or later."
        ) from error
    # Stale shapes, which one run may survive, can fail a run at another size or in another runtime.
    is_free = measured.network.free_size or measured.network.batch is None
    return measured if new_names or is_free else replace(measured, origin=found)
