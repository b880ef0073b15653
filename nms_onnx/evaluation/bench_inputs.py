"""The input that `bench` gives each model. A file that nms-onnx did not write is run exactly as it is."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from PIL import Image

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.request import Request
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.loading import LoadedModel, stored_record
from nms_onnx.runtime.intake import Intake, intake_of
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.record import Record


def intakes_for(loaded_models: Mapping[str, LoadedModel], size: tuple[int, int] | None) -> dict[str, Intake]:
    """Return how each model takes photos: as it records, or as its family does, or else as one of ours does."""
    ours = {
        name: _own_intake(record, name) for name, loaded in loaded_models.items() if (record := stored_record(loaded))
    }
    example = next(iter(ours.values()), None)
    intakes = {}
    for name, loaded in loaded_models.items():
        intake = ours.get(name) or Intake(describe_input(loaded.proto), _guess_preprocessing(loaded, example))
        network = intake.network
        if network.free_size and intake.settings.input == "tensor":
            if size:  # the same pixels for all, with no padding trimmed
                network = replace(network, size=size, stride=None)
            elif example and name not in ours:
                network = replace(network, size=example.network.size)
        if size not in (None, network.size):
            width, height = network.size
            raise InputError(
                Message(
                    "{--size} does not apply to {}, whose size is fixed at {}x{}. Leave it out.", name, width, height
                )
            )
        intakes[name] = intake._replace(network=network)
    return intakes


def batch_for(intake: Intake, photos: Sequence[np.ndarray]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the model's input for `photos`, and the (width, height) at which its network then runs."""
    height, width = photos[0].shape[:2]
    if intake.settings.input == "image":
        width, height = intake.settings.frame or (width, height)
        limits.enforce("batch x frame height x width", len(photos) * width * height, limits.MAX_NETWORK_PIXELS)
    if intake.settings.input == "image" or intake.network.stride:  # the input's shape follows the photos'
        photos = [photo if photo.shape == photos[0].shape else _resize_like(photo, photos[0]) for photo in photos]
    inputs, routes = zip(*map(intake.prepare, photos), strict=True)
    return intake.stack(inputs), (routes[0].graphs or routes[0].ours).padded


def _resize_like(photo: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(photo).resize(other.shape[1::-1], Image.Resampling.BILINEAR))


def _own_intake(record: Record, name: str) -> Intake:
    if record.input and record.head and not record.head.preprocessing:
        return Intake(record.input, COMMON_PREPROCESSING)
    return intake_of(record, name)


def _guess_preprocessing(loaded: LoadedModel, example: Intake | None) -> Preprocessing:
    """Guess the preprocessing of a file that is not ours. It matters because time depends on how much is found."""
    known = likeliest = None
    try:
        known = import_detector(loaded, Request()).head.preprocessing
    except UnknownHead as unknown:
        likeliest = unknown.fitting[0].head.preprocessing if unknown.fitting else None
    except InputError:
        pass
    return known or (example and example.steps) or likeliest or COMMON_PREPROCESSING
