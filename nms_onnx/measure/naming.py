"""The models of a comparison, each under a name of its own."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from nms_onnx.base.errors import InputError
from nms_onnx.ir.loading import Model

Models = Model | Iterable[Model] | Mapping[str, Model]


def by_name(models: Models) -> dict[str, Model]:
    """A mapping stays as it is. Otherwise a file goes by its path, numbered if it is given twice."""
    named: dict[str, Model] = {}
    if isinstance(models, Mapping):
        named.update(models)
    else:
        listed: list[Any] = (
            [models] if isinstance(models, str | bytes) or not isinstance(models, Iterable) else list(models)
        )
        for number, model in enumerate(listed, 1):
            name = str(model) if isinstance(model, str | os.PathLike) else f"model {number}"
            named[f"{name} ({number})" if name in named else name] = model
    if not named:
        raise InputError("there are no models to measure. Give at least one.")
    return named
