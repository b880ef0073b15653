"""From a model as found to a regular, measured one that takes the size and batch that were asked for."""

from contextlib import suppress

from nms_onnx.base.errors import InputError
from nms_onnx.host.inputs import describe_input, enforce_limits, exported_size, has_free_side
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.passes.assignments import plain_assignments
from nms_onnx.passes.dequantise import dequantise
from nms_onnx.passes.freeing.factors import CannotResize
from nms_onnx.passes.normalise import regular
from nms_onnx.passes.runner import run_pass
from nms_onnx.passes.sizing import is_placeholder, resized, rounded_up, stride_of
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings


def prepare(found: Host, settings: Settings, notes: list[str]) -> Probe:
    """A probed, regular copy of `found` that takes the size and batch of `settings`. Changes go into `notes`."""
    _refuse_our_own(found)
    probe = dequantise(regular(found, settings, notes), settings, notes)
    probe = run_pass(probe, plain_assignments, notes)
    probe = _as_declared(probe, found, settings, notes)
    size, batch = settings.size, settings.batch
    enforce_limits(probe.network, settings.fixed_size, settings.fixed_batch)
    if batch not in (None, 1, probe.network.batch):
        batch = "free"  # until the last step, so that the others need not run whole batches
    if settings.input == "image" and size != "free":
        size = size or probe.network.size
        may_trim = settings.trim_padding is not False and not settings.device.needs_constant_shapes
        if may_trim and (probe.network.free_size or size != probe.network.size):
            # The size is then only the largest that a frame is given. It is fixed later, unless padding is trimmed.
            probe = resized(probe, notes, "free", batch)
            return probe.with_usual_size(rounded_up(size, stride_of(probe), notes))
    return resized(probe, notes, size, batch)


def _as_declared(probe: Probe, found: Host, settings: Settings, notes: list[str]) -> Probe:
    """Free what is declared free but fixed inside, and what is declared fixed at a size that is no use."""
    declared, (width, height) = describe_input(found.proto), probe.network.size
    if is_placeholder(probe):
        with suppress(CannotResize):
            probe = resized(probe, [], "free", "free" if "n" in declared.axes else None)
            notes.append(f"freed the size and batch: the declared {width}x{height} is too small to be meant")
            return probe.with_usual_size(settings.fixed_size or exported_size(found.proto))
    may_be_free = not settings.device.needs_constant_shapes
    if settings.size is None and not probe.network.free_size and has_free_side(found.proto, declared):
        why = "--size chooses another"
        if declared.free_size and may_be_free:
            try:
                probe = resized(probe, notes, size="free")
            except CannotResize as error:
                why = f"it is declared free, but {error.reason}"
        if not probe.network.free_size:
            notes.append(f"fixed the network's size at {width}x{height}; {why}")
    if settings.batch is None and declared.batch is None and probe.network.batch and may_be_free:
        try:
            probe = resized(probe, notes, batch="free")
        except CannotResize as error:
            notes.append(f"fixed the batch at 1: it is declared free, but {error.reason}")
    return probe


def _refuse_our_own(host: Host) -> None:
    if metadata.KEY in topology.metadata_of(host.proto):
        raise InputError(f"{host.label} already has NMS: nms-onnx wrote it. Start from the original model.")
