"""A small way to write ONNX nodes that reads like the NumPy it stands for, at any opset from 11.

Python floats become float32 constants and Python ints int64, so write `x * 2.0` for floats. Asking twice for the
same operation gives the same tensor.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

FLOAT, INT32, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
END = 2**31 - 1

Dim: TypeAlias = "int | Tensor"  # a length: known now, or an int64 [1] at run time


def is_one(length: Dim) -> bool:
    """Whether a length is known now to be 1. One that is known only at run time may be anything."""
    return isinstance(length, int) and length == 1


class Builder:
    def __init__(self, opset: int, prefix: str = "nms", outer: "Builder | None" = None) -> None:
        self.opset, self.prefix, self._outer = opset, prefix, outer
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._stage = ""
        self._counts: Counter[str] = outer._counts if outer else Counter()
        self._made: dict[object, Any] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Name the nodes made inside, as a viewer will show them: nms/filter/Greater."""
        outer, self._stage = self._stage, name
        yield
        self._stage = outer

    def fresh_name(self, what: str) -> str:
        name = "/".join(filter(None, (self.prefix, self._stage, what)))
        self._counts[name] += 1
        # A numbered name is counted in its turn, since `what` may itself end in a number.
        return name if self._counts[name] == 1 else self.fresh_name(f"{what}_{self._counts[name]}")

    def tensor(self, name: str) -> "Tensor":
        return Tensor(self, name)

    def constant(self, value: Any, name: str | None = None) -> "Tensor":
        """A constant. One given a `name` is never shared, so that it can be found and changed later."""
        if self._outer:
            return self.tensor(self._outer.constant(value, name).name)
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype({"f": np.float32, "i": np.int64, "b": np.bool_}[array.dtype.kind])
        key = name or (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self.initializers.append(numpy_helper.from_array(array, name or self.fresh_name("constant")))
            self._made[key] = self.tensor(self.initializers[-1].name)
        return self._made[key]

    def name_of(self, value: Any) -> str:
        """How a node names `value` as its input: a Tensor, a constant, or None for an input that is left out."""
        if value is None:
            return ""
        return value.name if isinstance(value, Tensor) else self.constant(value).name

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> "Tensor":
        return self.op_outputs(op_type, 1, *inputs, **attributes)[0]

    def op_outputs(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list["Tensor"]:
        names = [self.name_of(value) for value in inputs]
        key = (op_type, count, *names, repr(attributes))
        if key not in self._made:
            name = self.fresh_name(op_type)
            outputs = [name, *(f"{name}:{index}" for index in range(1, count))]
            self.nodes.append(helper.make_node(op_type, names, outputs, name, **attributes))
            self._made[key] = [self.tensor(output) for output in outputs]
        return self._made[key]

    def named(self, tensor: "Tensor", name: str) -> "Tensor":
        self.nodes.append(helper.make_node("Identity", [tensor.name], [name], self.fresh_name(name.split("/")[-1])))
        return self.tensor(name)

    def vector(self, *dims: Dim) -> "Tensor":
        """The int64 vector of `dims`, such as a shape."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(np.array(dims, np.int64))
        return self.concat([dim if isinstance(dim, Tensor) else [dim] for dim in dims], 0)

    def concat(self, parts: Sequence[Any], axis: int) -> "Tensor":
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def zeros(self, *dims: Dim) -> "Tensor":
        return self.op("ConstantOfShape", self.vector(*dims), value=numpy_helper.from_array(np.zeros(1, np.float32)))

    def arange(self, stop: Dim) -> "Tensor":
        return self.op("Range", 0, stop if isinstance(stop, int) else stop.reshape(), 1)

    def where(self, condition: "Tensor", yes: Any, no: Any) -> "Tensor":
        return self.op("Where", condition, yes, no)

    def smaller(self, a: Dim, b: Dim) -> Dim:
        """The lesser of two int64 values; Min takes them only from opset 12."""
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.where(self.op("Less", a, b), a, b)

    def subgraph(self) -> "Builder":
        inner = Builder(self.opset, self.prefix, self)
        inner._stage = self._stage
        return inner

    def branch(self, condition: "Tensor", yes: "Tensor", no: "Tensor") -> "Tensor":
        """An If between two float tensors, each of which was made in a subgraph of its own."""
        first, second = (
            helper.make_graph(
                x.g.nodes, self.fresh_name("branch"), [], [helper.make_tensor_value_info(x.name, FLOAT, None)]
            )
            for x in (yes, no)
        )
        return self.op("If", condition, then_branch=first, else_branch=second)

    def as_loop_body(self, inputs: Mapping[str, int], outputs: Sequence[tuple["Tensor", int]]) -> GraphProto:
        """This subgraph, given element types. A loop's step number and condition are scalars; the rest are [B,n]."""

        def declared(name: str, kind: int, scalar: bool) -> ValueInfoProto:
            return helper.make_tensor_value_info(name, kind, [] if scalar else [None, None])

        return helper.make_graph(
            self.nodes,
            self.fresh_name("body"),
            [declared(name, kind, place < 2) for place, (name, kind) in enumerate(inputs.items())],
            [declared(tensor.name, kind, place < 1) for place, (tensor, kind) in enumerate(outputs)],
        )


class Tensor:
    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, builder: Builder, name: str) -> None:
        self.g, self.name = builder, name
        self._reshaped_from: Tensor | None = None

    def __bool__(self) -> bool:
        raise TypeError(f"the tensor {self.name!r} has no value until the graph runs. Test `is None`, or use Where.")

    def _arithmetic(self, op_type: str, other: Any, neutral: int) -> "Tensor":
        unchanged = isinstance(other, int | float) and other == neutral
        return self if unchanged else self.g.op(op_type, self, other)

    def __add__(self, other: Any) -> "Tensor":
        return self._arithmetic("Add", other, 0)

    def __sub__(self, other: Any) -> "Tensor":
        return self._arithmetic("Sub", other, 0)

    def __mul__(self, other: Any) -> "Tensor":
        return self._arithmetic("Mul", other, 1)

    def __truediv__(self, other: Any) -> "Tensor":
        return self._arithmetic("Div", other, 1)

    def __pow__(self, power: float) -> "Tensor":
        return self.apply("Sqrt") if power == 0.5 else self._arithmetic("Pow", float(power), 1)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __rsub__(self, other: Any) -> "Tensor":
        return self.g.op("Sub", other, self)

    def __rfloordiv__(self, other: Any) -> "Tensor":
        return self.g.op("Div", other, self)

    def __mod__(self, other: Any) -> "Tensor":
        return self - self // other * other

    def __matmul__(self, other: Any) -> "Tensor":
        return self.g.op("MatMul", self, other)

    def __gt__(self, other: Any) -> "Tensor":
        return self.g.op("Less", other, self)  # one type of operator fewer, and OpenVINO's Greater is true for NaN

    def __lt__(self, other: Any) -> "Tensor":
        return self.g.op("Less", self, other)

    def __and__(self, other: Any) -> "Tensor":
        return self.g.op("And", self, other)

    def __or__(self, other: Any) -> "Tensor":
        return self.g.op("Or", self, other)

    def __invert__(self) -> "Tensor":
        return self.g.op("Not", self)

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> "Tensor":
        return self.g.op(op_type, self, *inputs, **attributes)

    def equals(self, other: Any) -> "Tensor":
        return self.apply("Equal", other)

    def cast(self, to: int) -> "Tensor":
        return self.apply("Cast", to=to)

    def dim(self, axis: int) -> "Tensor":
        return self.apply("Shape").slice(axis, axis + 1, 0)

    def reshape(self, *dims: Dim) -> "Tensor":
        """As in ONNX, 0 copies the input's length at that axis."""
        # Each node costs microseconds however small it is, so a run of reshapes becomes one.
        source = self._reshaped_from if self._reshaped_from is not None and 0 not in dims else self
        return source._as_reshape(source.apply("Reshape", self.g.vector(*dims)))

    def _as_reshape(self, result: "Tensor") -> "Tensor":
        result._reshaped_from = self if self._reshaped_from is None else self._reshaped_from
        return result

    def transpose(self, *perm: int) -> "Tensor":
        return self if list(perm) == sorted(perm) else self.apply("Transpose", perm=list(perm))

    def take(self, index: Any, axis: int = 0) -> "Tensor":
        return self.apply("Gather", index, axis=axis)

    def take_along(self, index: "Tensor", axis: int) -> "Tensor":
        return self.apply("GatherElements", index, axis=axis)

    def slice(self, start: Dim, stop: Dim, axis: int) -> "Tensor":
        return self.apply("Slice", self.g.vector(start), self.g.vector(stop), [axis])

    def pad(self, before: Sequence[Dim], after: Sequence[Dim], value: Any = None) -> "Tensor":
        return self.apply("Pad", self.g.vector(*before, *after), *([] if value is None else [value]))

    def nonzero(self) -> "Tensor":
        """[n]: where this vector is not zero."""
        return self.apply("NonZero").reshape(-1)

    def top(self, count: int) -> list["Tensor"]:
        """Values and indices of the largest along axis 1, ties to the lower index."""
        return self.g.op_outputs("TopK", 2, self, [count], axis=1)

    def unsqueeze(self, axis: int) -> "Tensor":
        return self._as_reshape(self._along("Unsqueeze", axis, 13))

    def squeeze(self, axis: int) -> "Tensor":
        return self._as_reshape(self._along("Squeeze", axis, 13))

    def reduce(self, op_type: str, axis: int, keep: bool = True) -> "Tensor":
        return self._along(op_type, axis, 13 if op_type == "ReduceSum" else 18, keepdims=int(keep))

    def sum(self, axis: int, keep: bool = True) -> "Tensor":
        return self.reduce("ReduceSum", axis, keep)

    def max(self, axis: int, keep: bool = True) -> "Tensor":
        return self.reduce("ReduceMax", axis, keep)

    def _along(self, op_type: str, axis: int, input_since: int, **attributes: int) -> "Tensor":
        if self.g.opset >= input_since:
            return self.apply(op_type, [axis], **attributes)
        return self.apply(op_type, axes=[axis], **attributes)
