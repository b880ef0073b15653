"""The exact rewrites, as one pass: they share one trace and one check, which take longer than they do."""

from collections.abc import Callable

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.rewrites.channels import widen_channels
from nms_onnx.passes.rewrites.int8_silu import fuse_dequantised_silu
from nms_onnx.passes.rewrites.joined import activate_before_joining
from nms_onnx.passes.rewrites.pooling import chain_pools
from nms_onnx.passes.rewrites.rewriter import Rewriter
from nms_onnx.passes.rewrites.scales import fold_batch_norms
from nms_onnx.passes.rewrites.siblings import merge_siblings
from nms_onnx.passes.rewrites.splits import split_convolutions
from nms_onnx.passes.rewrites.transposed import merge_transposed
from nms_onnx.passes.rewrites.upsampling import convolve_before_enlarging
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.settings import Settings

Rewrite = Callable[[Rewriter], int]  # returns the number of places that it changed

# In this order. Widening comes last, since it alone changes the shapes of tensors that keep their names.
REWRITES: dict[str, Rewrite] = {
    "batch normalisation": fold_batch_norms,
    "SPP": chain_pools,
    "Split": split_convolutions,
    "upsampling": convolve_before_enlarging,
    "int8 SiLU": fuse_dequantised_silu,
    "activation": activate_before_joining,
    "narrow outputs": merge_siblings,
    "ConvTranspose": merge_transposed,
    "channel padding": widen_channels,
}


def optimise(traced: TracedModel, settings: Settings) -> TracedModel:
    """The network with every rewrite that applies. They are measured on CPUs, so other targets get none."""
    if not (settings.pushdown and settings.device.tuned_for_cpu_kernels):
        return traced
    try:
        return run_pass(traced, apply_rewrites)
    except VerificationError as error:
        return traced.with_note(f"left the layers as they are, since a faster form failed its check: {error.problem}")


def apply_rewrites(traced: TracedModel, rewrites: dict[str, Rewrite] = REWRITES) -> PassResult | None:
    model, done = traced.proto, []
    rewriter = Rewriter(model, traced)
    for name, rewrite in rewrites.items():
        if count := rewrite(rewriter):
            done.append(f"{name} ({count})")
            model = rewriter.finish()
            rewriter = Rewriter(model, traced)
    return PassResult(model, [f"rewrote layers for speed, with the same results: {', '.join(done)}"]) if done else None
