"""One run's outputs, read by field. Many candidate heads ask for the same columns, so each answer is kept."""

from collections.abc import Mapping

import numpy as np

from nms_onnx.reference.decode import field_values
from nms_onnx.spec.head import Field, Head

_FEW_ROWS = 500


def within_unit(values: np.ndarray) -> np.ndarray:
    """For each column of [N,width], whether it could hold probabilities. NaN does not count against it."""
    return (np.fmin.reduce(values, axis=0, initial=0) >= -1e-3) & (np.fmax.reduce(values, axis=0, initial=0) <= 1.01)


class Sample:
    def __init__(self, tensors: Mapping[str, np.ndarray], traced: bool = False) -> None:
        self.tensors = tensors
        self.traced = traced  # each convolution gave its own constant, so equal values have one source
        self._values: dict[object, np.ndarray] = {}
        self._bounded: dict[object, np.ndarray] = {}
        self._whole: dict[str, bool] = {}

    def values(self, head: Head, field: Field) -> np.ndarray:
        """[N,width] of the first image."""
        key = _key(head, field)
        if key not in self._values:
            self._values[key] = field_values(head, self.tensors, field)
        return self._values[key]

    def few(self, head: Head, field: Field) -> np.ndarray:
        """Rows from every level, for questions about columns."""
        values = self.values(head, field)
        return values[:: len(values) // _FEW_ROWS | 1]

    def bounded(self, head: Head, field: Field) -> np.ndarray:
        """For each of a field's columns, whether it could hold probabilities."""
        key = _key(head, field)
        if key not in self._bounded:
            self._bounded[key] = within_unit(self.few(head, field) if self.traced else self.values(head, field))
        return self._bounded[key]

    def all_bounded(self, name: str) -> bool:
        if name not in self._whole:
            self._whole[name] = bool(within_unit(self.tensors[name].ravel()))
        return self._whole[name]


def _key(head: Head, field: Field) -> object:
    places = map(head.place, head.parts(field))
    return tuple((output.names, output.layout, output.shared_classes, *columns) for output, *columns in places)
