"""Giving a network another size or batch. A fixed axis is first freed and proved, and then fixed again if asked."""

from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec.structs import replace

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.inputs import enforce_limits
from nms_onnx.host.probe import Probe
from nms_onnx.passes.folding import fixed_as
from nms_onnx.passes.freeing.factors import CannotResize
from nms_onnx.passes.freeing.proof import freed
from nms_onnx.passes.freeing.walk import stride_needed, walk
from nms_onnx.passes.runner import run_pass
from nms_onnx.spec.record import NetworkInput

WantedSize = tuple[int, int] | Literal["free"] | None  # (width, height). None leaves it as it is.
WantedBatch = int | Literal["free"] | None

_LARGEST_PLACEHOLDER = 32


def resized(probe: Probe, notes: list[str], size: WantedSize = None, batch: WantedBatch = None) -> Probe:
    """The network with that size and batch, and the same output names. Raises CannotResize, which says why not.

    A size that the network cannot take is rounded up to its stride.
    """
    network = probe.network
    fixed_size, fixed_batch = (None if size == "free" else size), (None if batch == "free" else batch)
    enforce_limits(network, fixed_size, fixed_batch)
    frees_size = not network.free_size and size not in (None, network.size)
    frees_batch = network.batch is not None and batch not in (None, network.batch)
    if frees_size or frees_batch:
        probe = _freed(probe, frees_size, frees_batch, notes)
    wanted = probe.network
    if fixed_size is not None and wanted.free_size:
        wanted = replace(wanted, size=fixed_size, free_size=False)
    if fixed_batch is not None:
        wanted = replace(wanted, batch=fixed_batch)
    if wanted == probe.network:
        return probe
    if probe.network.free_size and not wanted.free_size:
        return _at_size(probe, wanted, any_size_may_run=not frees_size, notes=notes)
    return run_pass(probe, partial(fixed_as, wanted), notes)


def resized_like(probe: Probe, network: NetworkInput) -> Probe:
    """The network with the size and batch that a written model records."""
    result = resized(probe, [], "free" if network.free_size else network.size, network.batch or "free")
    return result.with_usual_size(network.size) if network.free_size else result


def stride_of(probe: Probe) -> int:
    """The multiple that each side of the input should be."""
    return probe.stride or stride_needed(walk(probe, size=True, batch=False))


def rounded_up(size: tuple[int, int], stride: int, notes: list[str]) -> tuple[int, int]:
    width, height = (-(-side // stride) * stride for side in size)
    if (width, height) != size:
        why = f"each side must be a multiple of {stride}"
        notes.append(f"rounded the size up from {size[0]}x{size[1]} to {width}x{height}: {why}")
    return width, height


def is_placeholder(probe: Probe) -> bool:
    """Whether the declared size leaves the coarsest map a single cell, as when an exporter was given any tensor."""
    if probe.network.free_size or max(probe.network.size) > _LARGEST_PLACEHOLDER:
        return False
    with suppress(CannotResize):
        return stride_of(probe) >= max(probe.network.size)
    return False


def _freed(probe: Probe, size: bool, batch: bool, notes: list[str]) -> Probe:
    network, label = probe.network, probe.host.label
    try:
        if batch and "n" not in network.axes:
            raise CannotResize("its input has no batch axis")
        result = freed(probe, size, batch)
    except CannotResize as error:
        if size and batch:  # name the one that is at fault
            _freed(probe, True, False, [])
        what, option = ("batch", "--batch") if batch else ("size", "--size")
        exported = f"a batch of {network.batch}" if batch else f"{network.size[0]}x{network.size[1]}"
        message = (
            f"{label} works only at {exported}: {error.reason}. "
            f"Leave out {option}, or export the model again with the {what} that you need."
        )
        raise CannotResize(error.reason, message) from error
    held = [f"{network.size[0]}x{network.size[1]}"] if size else []
    if batch:
        held.append(f"a batch of {network.batch}")
    notes.append(f"rewrote the shapes that held only for {' and '.join(held)}")
    return result


def _at_size(probe: Probe, wanted: NetworkInput, any_size_may_run: bool, notes: list[str]) -> Probe:
    """A network that was exported free keeps any size that it runs at. One that we freed is proved for multiples."""
    stride = stride_of(probe)
    if any_size_may_run and rounded_up(wanted.size, stride, []) != wanted.size:
        with suppress(InputError, VerificationError):
            return run_pass(probe, partial(fixed_as, wanted), notes)
    wanted = replace(wanted, size=rounded_up(wanted.size, stride, notes))
    enforce_limits(wanted)
    try:
        return run_pass(probe, partial(fixed_as, wanted), notes)
    except (InputError, VerificationError) as error:
        width, height = probe.runs[0].size
        cause = str(error).splitlines()[0].removeprefix("the rewritten network does not run: ")
        raise CannotResize(
            f"it does not run at {wanted.size[0]}x{wanted.size[1]}",
            f"{cause}\nIt does run at {width}x{height}. Give a --size whose sides are larger multiples of {stride}.",
        ) from error
