"""The models of a comparison, each under a name of its own."""

import os
from collections.abc import Iterable, Mapping

from onnx import ModelProto

from nms_onnx.base.errors import InputError
from nms_onnx.host.loading import Model

Models = Model | Iterable[Model] | Mapping[str, Model]


def by_name(models: Models) -> dict[str, Model]:
    """A mapping stays as it is. Otherwise a file goes by its path, numbered if it is given twice."""
    named: dict[str, Model] = {}
    if isinstance(models, Mapping):
        named.update(models)
    else:
        for number, model in enumerate([models] if isinstance(models, str | os.PathLike | ModelProto) else models, 1):
            name = f"model {number}" if isinstance(model, ModelProto) else str(model)
            named[f"{name} ({number})" if name in named else name] = model
    if not named:
        raise InputError("there are no models to measure. Give at least one.")
    return named
