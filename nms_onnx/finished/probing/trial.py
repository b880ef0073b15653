"""Experiments on what a model does after its last layers. The layers themselves run only once."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from onnx import helper, numpy_helper
from PIL import Image, ImageDraw

from nms_onnx.finished.probing.flow import RESHAPES, Flow
from nms_onnx.host.inputs import other_feeds, required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Feeds, run
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.spec.head import Preprocessing
from nms_onnx.spec.record import NetworkInput

Experiment = Callable[[Mapping[str, np.ndarray]], Feeds]


class Unreadable(Exception):
    """The graph does something that cannot be undone. The message is a clause that says what."""


class Trial:
    """`values` holds every tensor of the tail, and all that the tail reads, from a run on a picture of discs."""

    def __init__(self, host: Host, network: NetworkInput, batch: int = 1) -> None:
        self.host, self.network, self.flow = host, network, Flow(host.proto)
        self.batch = network.batch or batch
        made = {name for node in self.flow.tail for name in node.output if name}
        read = {name for node in self.flow.tail for name in topology.reads(node)} | set(self.flow.outputs)
        border = sorted((read & self.flow.made_by.keys()) - made)
        steps = Preprocessing("rgb", (0,), (1 if network.dtype == "uint8" else 255,), "stretch")
        self.values = other_feeds(host.proto, self.batch)
        self.values[network.name] = self.as_batch(preprocess(_discs(), steps, network)[0])
        editor = Editor(host.proto)
        editor.expose([*border, *sorted(made - self.flow.overlap_tables)])
        exposed = host.with_proto(editor.finish())
        self.values |= run(host, exposed.session(optimise=False), self.values)
        self._weights = {t.name: t for graph in topology.all_graphs(host.proto.graph) for t in graph.initializer}
        self._made_anywhere = topology.producers(topology.all_nodes(host.proto))

        editor = Editor(host.proto)
        for name in border:
            self._cut(editor, name)
        self._tail = editor.finish(drop_unused_inputs=True)

    def as_batch(self, image: np.ndarray) -> np.ndarray:
        return image.repeat(self.batch, axis=0)

    def editor(self) -> Editor:
        """Of the tail alone."""
        return Editor(self._tail)

    def experiment(self, wanted: Sequence[str], fed: Iterable[str] = (), editor: Editor | None = None) -> Experiment:
        """A function from values for the tensors `fed`, or for the model's own inputs, to the tensors `wanted`."""
        editor = editor or self.editor()
        for name in fed:
            self._cut(editor, name)
        editor.set_outputs(wanted)
        host = self.host.with_proto(editor.finish(drop_unused_inputs=True))
        session, inputs = host.session(optimise=False), [value.name for value in required_inputs(host.proto)]
        return lambda given: run(host, session, {name: given.get(name, self.values[name]) for name in inputs})

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a tensor that no pixel changes, also inside an If or a Loop."""
        if name in self._weights:
            return self.host.array(self._weights[name])
        if name in self.values:
            return None if name in self.flow.live else self.values[name]
        node = self._made_anywhere.get(name)
        if node is not None and node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            return numpy_helper.to_array(value) if node.attribute[0].name == "value" else np.array(value)
        return self.constant(node.input[0]) if node is not None and node.op_type in RESHAPES else None

    def number(self, name: str) -> float | None:
        """A constant that holds one value, as its author typed it: 0.45 rather than float32's 0.449999988."""
        value = self.constant(name)
        if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "fiu":
            return None
        return float(str(value.reshape(())))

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

    def _cut(self, editor: Editor, name: str) -> None:
        editor.cut(name, helper.np_dtype_to_tensor_dtype(self.values[name].dtype))


def _discs() -> np.ndarray:
    """Coloured ellipses on grey. Unlike noise, these look a little like objects to any detector."""
    random = np.random.default_rng(0)
    picture = Image.new("RGB", (640, 640), (114, 114, 114))
    for _ in range(12):
        centre, radii, colour = random.uniform(60, 580, 2), random.uniform(20, 110, 2), random.uniform(0, 255, 3)
        ImageDraw.Draw(picture).ellipse([*(centre - radii), *(centre + radii)], tuple(map(int, colour)))
    return np.asarray(picture)
