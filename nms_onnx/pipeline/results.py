"""What `append`, `build` and `inspect` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto, ValueInfoProto, helper

from nms_onnx.pushdown.plan import Pushdown
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.verification.report import Verification

if TYPE_CHECKING:
    from nms_onnx.int8.quantise import Int8Report


@dataclass(frozen=True)
class Result:
    model: ModelProto
    record: Record  # what the model's metadata holds
    path: Path | None = None  # where it was saved
    reasons: tuple[str, ...] = ()  # why this head
    pushdown: Pushdown | None = None
    verification: Verification | None = None
    int8: "Int8Report | None" = None
    notes: tuple[str, ...] = ()  # changes to the host

    @property
    def head(self) -> Head:
        if self.record.head is None:
            raise AttributeError("a model from `build` has no head")
        return self.record.head

    @property
    def inputs(self) -> dict[str, str]:
        """Type and shape by name."""
        return {value.name: _signature(value) for value in self.model.graph.input}

    @property
    def outputs(self) -> dict[str, str]:
        return {value.name: _signature(value) for value in self.model.graph.output}


def _signature(value: ValueInfoProto) -> str:
    kind = value.type.tensor_type
    dims = ",".join(str(dim.dim_param or dim.dim_value or "?") for dim in kind.shape.dim)
    return f"{helper.tensor_dtype_to_np_dtype(kind.elem_type)} [{dims}]"
