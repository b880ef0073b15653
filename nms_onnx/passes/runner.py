"""The one runner of passes. A pass turns a network into another, and the runner checks it and collects its notes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from onnx import ModelProto

from nms_onnx.core.errors import RunError, VerificationError
from nms_onnx.ir.external_weights import externalise_weights
from nms_onnx.ir.loading import InputValue, LoadedModel
from nms_onnx.ir.tracing import TracedModel, trace_model
from nms_onnx.passes.equality import check_same_outputs
from nms_onnx.spec.record import NetworkInput

Network = TypeVar("Network", TracedModel, LoadedModel)


@dataclass(frozen=True)
class PassResult:
    model: ModelProto  # from `Editor.finish`
    notes: Sequence[str] = ()  # for the summary
    input: NetworkInput | None = None  # the image input, if it changed
    removed_inputs: Mapping[str, InputValue] = field(default_factory=dict)
    inexact: str | None = None  # why the results are no longer those of the user's file, if they are not


def run_pass(
    before: Network,
    rewrite: Callable[[Network], PassResult | None],
    check: Callable[[Network, Network], None] = check_same_outputs,
) -> Network:
    """The rewritten network with the pass's notes added, or `before` if `rewrite` finds nothing to do.

    The result is traced if `before` was. `check` is given both networks, and raises VerificationError.
    """
    result = rewrite(before)
    if result is None:
        return before
    loaded = replace(
        before.with_proto(result.model),
        notes=before.notes + tuple(result.notes),
        removed_inputs={**before.removed_inputs, **result.removed_inputs},
        inexact=before.inexact or result.inexact,
    )
    network, is_exact = result.input, result.inexact is None
    result = None  # or it would hold on to the weights that are moved out next
    if loaded.arrays is not None:
        loaded = externalise_weights(loaded)
    try:
        after = _trace_rewritten(before, loaded, network, is_exact) if isinstance(before, TracedModel) else loaded
        check(before, after)
    except RunError as error:
        raise VerificationError(f"the rewritten network does not run: {error.problem}") from error
    return after


def _trace_rewritten(
    before: TracedModel, loaded: LoadedModel, network: NetworkInput | None, is_exact: bool
) -> TracedModel:
    old, new = before.input, network or before.input
    after = trace_model(loaded, new, before)
    if after.input.free_size != new.free_size:
        raise VerificationError("the rewritten network runs at one size only.")
    if after.input.batch != new.batch:
        raise VerificationError("the rewritten network does not keep the images of a batch apart.")
    takes_no_more = (
        (old.name, old.axes, old.dtype) == (new.name, new.axes, new.dtype)
        and old.batch in (None, new.batch)
        and (old.free_size or (old.size == new.size and not new.free_size))
        and len(before.proto.graph.input) == len(after.proto.graph.input)
    )
    stands_in = is_exact and takes_no_more and set(after.outputs) <= set(before.outputs)
    return replace(after, origin=before.reference if stands_in else None)
