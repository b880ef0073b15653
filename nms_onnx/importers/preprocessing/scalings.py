"""The scalings of pixels that detectors are trained with, and comparing one with another."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import Message, Option, join_messages
from nms_onnx.spec.head import Channels, Preprocessing

ORDERS: tuple[Channels, ...] = ("rgb", "bgr")
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # red, green, blue


class Scaling(NamedTuple):
    """value = (pixel - mean) / std, with one number or three of each."""

    mean: np.ndarray
    std: np.ndarray

    @staticmethod
    def of(form: Preprocessing) -> "Scaling":
        return Scaling(np.array(form.mean, float), np.array(form.std, float))

    def is_near(self, other: "Scaling") -> bool:
        """Such as 127 / 128 and 127.5 / 127.5, which no network tells apart."""
        return np.allclose(self.mean, other.mean, rtol=0, atol=1.5) and np.allclose(self.std, other.std, rtol=0.02)

    @property
    def is_usual(self) -> bool:
        return any(self.is_near(each) for order in ORDERS for each in usual_scalings(order))


UNSCALED = Scaling(np.zeros(1), np.ones(1))
UNIT = Scaling(np.zeros(1), np.full(1, 255.0))
SIGNED = Scaling(np.full(1, 127.5), np.full(1, 127.5))


def usual_scalings(channels: str) -> list[Scaling]:
    """0..1, plain pixels, -1..1, and last ImageNet's mean and std in the order of `channels`."""
    order = -1 if channels == "bgr" else 1
    return [UNIT, UNSCALED, SIGNED, Scaling(np.array(_IMAGENET_MEAN[::order]), np.array(_IMAGENET_STD[::order]))]


def other_order(channels: Channels) -> Channels:
    return "rgb" if channels == "bgr" else "bgr"


def apply_scaling(form: Preprocessing, scaling: Scaling) -> Preprocessing:
    """`form` with another mean and std, each as one round number where that is what it is."""
    return replace(form, mean=_tidy(scaling.mean), std=_tidy(scaling.std))


def _tidy(values: np.ndarray) -> tuple[float, ...]:
    rounded = [float(f"{round(value, 3):.6g}") + 0.0 for value in values.tolist()]  # adding 0.0 turns -0.0 into 0.0
    return tuple(rounded[:1] if len(set(rounded)) == 1 else rounded)


def as_options(form: Preprocessing, with_fit: bool = False) -> Message:
    """The options that state `form`, for a message that suggests it."""
    values = {"channels": form.channels, "mean": form.mean, "std": form.std} | ({"fit": form.fit} if with_fit else {})
    return join_messages(" ", (Option(key, value) for key, value in values.items()))
