"""Running a pass, which turns one network into another, and checking its result against its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.probe import Probe, probe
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
    found = list(result.notes)
    try:
        after = probe(before.host.with_proto(result.model), result.network or before.network, found)
    except InputError as error:
        cause = str(error).splitlines()[0]
        raise VerificationError(f"the rewritten network does not run: {cause}") from error
    check(before, after)
    notes += found
    return after
