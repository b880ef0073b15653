"""Running a pass, which turns one network into another, and checking its result against its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.measuring import probe
from nms_onnx.host.parking import parked
from nms_onnx.host.probe import Probe
from nms_onnx.passes.equality import same_outputs
from nms_onnx.spec.record import NetworkInput


@dataclass(frozen=True)
class Rewritten:
    model: ModelProto  # from `Editor.finish`
    notes: Sequence[str] = ()  # for the summary
    network: NetworkInput | None = None  # the image input, if it changed


Pass = Callable[[Probe], Rewritten | None]  # None: there is nothing to do
Check = Callable[[Probe, Probe], None]  # given the networks before and after; raises VerificationError


def run_pass(before: Probe, rewrite: Pass, notes: list[str], check: Check = same_outputs) -> Probe:
    """The rewritten network, probed and checked, or `before` itself. Its notes are added only once it has passed."""
    result = rewrite(before)
    if result is None:
        return before
    host, network, new_notes = before.host.with_proto(result.model), result.network or before.network, result.notes
    del result  # or it would hold the weights that are parked
    host = parked(host) if host.may_park else host
    try:
        after = probe(host, network, also=before.runs[0], multiple=before.multiple)
    except InputError as error:
        cause = str(error).splitlines()[0]
        raise VerificationError(f"the rewritten network does not run: {cause}") from error
    if after.network.free_size != network.free_size:
        raise VerificationError("the rewritten network runs at one size only.")
    if after.network.batch != network.batch:
        raise VerificationError("the rewritten network does not keep the images of a batch apart.")
    check(before, after)
    notes += new_notes
    origin = before.reference if check is same_outputs and _stands_for(before, after) else None
    return replace(after, origin=origin, stride=before.stride or after.stride)


def _stands_for(before: Probe, after: Probe) -> bool:
    """Whether `before` takes whatever `after` takes, and gives all that it gives."""
    old, new = before.network, after.network
    return (
        (old.name, old.axes, old.dtype) == (new.name, new.axes, new.dtype)
        and old.batch in (None, new.batch)
        and (old.free_size or (old.size == new.size and not new.free_size))
        and len(before.host.proto.graph.input) == len(after.host.proto.graph.input)
        and set(after.outputs) <= set(before.outputs)
    )
