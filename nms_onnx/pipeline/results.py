"""What `append`, `build` and `inspect` return."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto, ValueInfoProto, helper

from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.emit.pushdown.plan import Pushdown
from nms_onnx.importers.preprocessing.choice import Choice
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.saving import check_destination, save
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.report import Verification

if TYPE_CHECKING:
    from nms_onnx.pipeline.cascade.judging import CascadeReport
    from nms_onnx.pipeline.int8.agreement import Int8Report


@dataclass(frozen=True)
class Result:
    """A finished model, and what was found out on the way. Pass it wherever a model is taken."""

    loaded: LoadedModel = field(repr=False)  # the model, with the files that it came from
    record: Record  # what the model's metadata holds
    path: Path | None = None  # where it was saved
    reasons: tuple[str, ...] = ()  # why this head
    preprocessing: Choice | None = None  # with where each value came from
    pushdown: Pushdown | None = None
    verification: Verification | None = None
    int8: "Int8Report | None" = None
    notes: tuple[str, ...] = ()  # changes to the user's network
    is_preview: bool = False  # from `inspect`, which checks nothing
    cascade: "CascadeReport | None" = None

    @property
    def model(self) -> ModelProto:
        return self.loaded.proto

    @property
    def head(self) -> Head:
        if self.record.head is None:
            raise AttributeError("a model from `build` has no head")
        return self.record.head

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def inputs(self) -> dict[str, str]:
        """Type and shape by name."""
        return {value.name: _signature(value) for value in self.model.graph.input}

    @property
    def outputs(self) -> dict[str, str]:
        return {value.name: _signature(value) for value in self.model.graph.output}

    def save(self, output: PathLike, *, force: bool = False) -> "Result":
        """Write the model, and return this result with its `path`. Only `force` replaces a file that is not ours."""
        if self.is_preview:
            raise InputError("`inspect` does not verify, so its model is not saved. Call `append` for that.")
        check_destination(self.loaded, output, (), force)
        save(self.loaded, output)
        return replace(self, path=Path(output))


def _signature(value: ValueInfoProto) -> str:
    kind = value.type.tensor_type
    dims = ",".join(str(dim.dim_param or dim.dim_value or "?") for dim in kind.shape.dim)
    return f"{helper.tensor_dtype_to_np_dtype(kind.elem_type)} [{dims}]"
