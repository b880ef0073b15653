"""Experiments on a model's tail, which is all that it does after its last layers. The layers run only once."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from onnx import helper

from nms_onnx.core.errors import InputError, Message
from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel, as_number
from nms_onnx.ir.operators import RESHAPERS
from nms_onnx.ir.running import Feeds, Runner, SubgraphRunner
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.head import Preprocessing
from nms_onnx.spec.record import NetworkInput

Experiment = Callable[[Feeds], Feeds]


class Unreadable(Exception):
    """The graph does something that cannot be undone. The message is a clause that says what."""


def refusal(label: str, error: Unreadable) -> InputError:
    advice = "Export it without NMS or other post-processing."
    return InputError(Message("cannot take over the last step of {}: {}. {}", label, error, advice))


class Tail:
    """`values` holds every tensor of the tail, and all that the tail reads, from a run on a generated picture."""

    def __init__(self, loaded: LoadedModel, network: NetworkInput, batch: int = 1) -> None:
        self.loaded, self.input, self.flow = loaded, network, Dataflow(loaded)
        self.batch = network.batch or batch
        made = {name for node in self.flow.tail for name in node.output if name}
        read = {name for node in self.flow.tail for name in topology.reads(node)} | set(self.flow.outputs)
        border = sorted((read & self.flow.made_by.keys()) - made)
        steps = Preprocessing("rgb", (0,), (1 if network.dtype == "uint8" else 255,), "stretch")
        image = preprocess(generate_pictures(1, network.size)[0], steps, network)[0]
        self.values = other_feeds(loaded.proto, self.batch)
        self.values[network.name] = image.repeat(self.batch, axis=0)
        editor = Editor(loaded.proto)
        editor.expose([*border, *sorted(made - self.flow.overlap_tables)])
        self.values |= Runner(loaded.with_proto(editor.finish()))(self.values)

        editor = Editor(loaded.proto)
        for name in border:
            editor.cut(name, helper.np_dtype_to_tensor_dtype(self.values[name].dtype))
        self._tail = editor.finish(drop_unused_inputs=True)

    def editor(self) -> Editor:
        """An editor that holds the tail alone."""
        return Editor(self._tail)

    def experiment(self, wanted: Sequence[str], fed: Iterable[str] = (), editor: Editor | None = None) -> Experiment:
        """A function from values for the tensors `fed`, or for the model's own inputs, to the tensors `wanted`."""
        run = SubgraphRunner(self.loaded, wanted, {name: self.values[name] for name in fed}, editor or self.editor())
        return lambda given: run(self.values | given)

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a tensor that no pixel changes, also inside an If or a Loop."""
        if name in self.values:
            return None if name in self.flow.live else self.values[name]
        return self.loaded.stored(name, (*RESHAPERS, "Cast"))

    def number(self, name: str) -> float | None:
        return as_number(self.constant(name))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self.values.get(name), "shape", ()))

    def size(self, name: str) -> int:
        return int(getattr(self.values.get(name), "size", 0))

    def kind(self, name: str) -> str:
        """NumPy's letter for the tensor's type, such as "f"."""
        value = self.values.get(name)
        return value.dtype.kind if isinstance(value, np.ndarray) else ""

    def holds_floats(self, name: str) -> bool:
        return self.kind(name) == "f"
