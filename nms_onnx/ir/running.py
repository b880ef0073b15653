"""Running a model, or a part that is cut out of one, in ONNX Runtime."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper

from nms_onnx.core.errors import Message, RunError, VerificationError
from nms_onnx.core.sessions import CPU, reason
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel, release_freed_memory

Feeds = dict[str, np.ndarray]

_LARGE_INPUT_BYTES = _LARGE_OUTPUT_BYTES = 2**24


class Runner:
    """Runs a model and returns its outputs by name. It holds no working memory between runs.

    Feeds that the model has no input for are ignored. Without `optimise` it starts quickly and runs each node as
    written. Raises RunError if ONNX Runtime cannot load or run the model.
    """

    def __init__(self, model: LoadedModel, optimise: bool = False, providers: list[str] | None = None) -> None:
        self.inputs = [value.name for value in model.proto.graph.input]
        self._model, self._session = model, model.session(optimise=optimise, providers=providers)
        self._may_use_arena = optimise and providers in (None, [CPU])

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Feeds:
        feeds = {name: feeds[name] for name in self.inputs if name in feeds}
        # Fresh pages for each large tensor take longer than the arithmetic. An arena reuses them, and goes with its
        # session once no output lies in it.
        uses_arena = self._may_use_arena and sum(values.nbytes for values in feeds.values()) >= _LARGE_INPUT_BYTES
        session = self._model.session(keep_memory=True) if uses_arena else self._session
        try:
            results = session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no base class
            shapes = ", ".join(str(list(value.shape)) for value in feeds.values())
            raise RunError(
                f"{self._model.label} does not run on an input of shape {shapes}: {reason(error)}",
                Message(
                    "If its size is declared free, give the size that it was exported at with {--size}. Or export it "
                    "again."
                ),
            ) from error
        if sum(getattr(values, "nbytes", 0) for values in results) >= _LARGE_OUTPUT_BYTES:
            release_freed_memory()
        return {name: x.copy() if uses_arena else x for name, x in zip(self._model.outputs, results, strict=True)}


class SubgraphError(VerificationError):
    """A part that nms-onnx cut out of a working model does not run. That is our fault, so it is no InputError."""

    def __init__(self, error: RunError) -> None:
        super().__init__(
            f"a part that nms-onnx cut out of the model failed: {error.problem}",
            "This is a fault of nms-onnx. Please report it, with the name of the model's exporter.",
        )


class SubgraphRunner:
    """Runs the part of a model that computes `outputs`. It starts at the model's inputs and at the tensors in `fed`.

    `fed` holds a value for each, which a call may replace. `editor` holds any changes to make to the model first.
    """

    def __init__(
        self, model: LoadedModel, outputs: Iterable[str], fed: Mapping[str, np.ndarray], editor: Editor | None = None
    ) -> None:
        editor = editor or Editor(model.proto)
        for name in filter(editor.made_by.__contains__, list(fed)):
            editor.cut(name, helper.np_dtype_to_tensor_dtype(fed[name].dtype))
        editor.set_outputs(dict.fromkeys(outputs))
        try:
            self._run = Runner(model.with_proto(editor.finish(drop_unused_inputs=True)))
        except RunError as error:
            raise SubgraphError(error) from error
        self.inputs, self._fed = self._run.inputs, fed

    def __call__(self, given: Mapping[str, np.ndarray] = {}) -> Feeds:
        try:
            return self._run({**self._fed, **given})
        except RunError as error:
            raise SubgraphError(error) from error
