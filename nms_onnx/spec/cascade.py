"""What a model stores of `--cascade`: a cheap estimate of each cell's best score (docs/cascade.md)."""

from nms_onnx.spec.head import Finite, Section

ESTIMATES = "nms/cascade/estimates"  # the tensor [B,N] that holds them, which verification reads


class Probe(Section, frozen=True, omit_defaults=False):
    """A linear function of one level's feature map. Its sigmoid is meant to exceed the cell's best score."""

    tensor: str  # [B,C,H,W], in the network
    weights: tuple[Finite, ...]  # one for each channel
    bias: Finite


Cascade = tuple[Probe, ...]  # by level
