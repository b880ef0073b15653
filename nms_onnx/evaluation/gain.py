"""A quick timing of a new model against the file that it was made from, for the summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.core.sessions import open_session, run_session
from nms_onnx.core.timing import cpu_time, interleave
from nms_onnx.ir.inputs import describe_input, other_feeds
from nms_onnx.ir.loading import LoadedModel, load, release_freed_memory
from nms_onnx.ir.topology import metadata_of
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import find_sources
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import Preprocessor
from nms_onnx.spec.head import COMMON_PREPROCESSING
from nms_onnx.spec.record import KEY

_SECONDS = 0.5  # a slow model is timed only once
_MOST_ROUNDS = 40
_MOST_PIXELS, _MOST_BYTES = 2**22, 2**27  # beyond these, even a few runs would keep the user waiting
_USUAL_FRAME = (1280, 720)


@dataclass(frozen=True)
class Gain:
    """CPU times for one image on one thread. Only a model with `--input image` has its preprocessing timed."""

    original_ms: float
    ms: float
    ratio: float
    frame: tuple[int, int]


def measure_gain(original: PathLike, result: Result, images: PathLike | None) -> Gain | None:
    """None where a CPU's time would say nothing, would take long to find, or the original is ours or does not run."""
    network, settings = result.record.input, result.settings
    if network is None or settings.device.caps_candidates or settings.tile or result.loaded.data_folder:
        return None
    if (network.batch or 1) * network.size[0] * network.size[1] > _MOST_PIXELS or result.model.ByteSize() > _MOST_BYTES:
        return None
    release_freed_memory()
    steps = result.head.preprocessing or COMMON_PREPROCESSING
    ours = Preprocessor(network, steps, settings)
    try:
        photo = (
            read_photo(find_sources(images, 1)[0])
            if images
            else generate_pictures(1, settings.upright_frame or _USUAL_FRAME)[0]
        )
        found = load(original)
        if KEY in metadata_of(found.proto):
            return None
        theirs = _preprocessor(found, ours)
        calls = {"original": _call(found, theirs, photo), "ours": _call(result.loaded, ours, photo)}
        before, after = interleave(calls, _rounds(), warmup=1, clock=cpu_time).values()
    except InputError:
        return None
    their_batch, our_batch = theirs.network.batch or 1, network.batch or 1
    frame = photo.shape[1], photo.shape[0]
    return Gain(
        before.median_ms / their_batch, after.median_ms / our_batch, after.ratio * our_batch / their_batch, frame
    )


def _preprocessor(found: LoadedModel, ours: Preprocessor) -> Preprocessor:
    network = describe_input(found.proto)
    if network.free_size:  # its user can choose the same shape
        network = replace(network, size=ours.network.whole_size or ours.network.size, stride=ours.network.stride)
    elif min(network.size) <= 32 < min(ours.network.size):
        raise InputError("its declared size is only a placeholder.")
    return Preprocessor(network, ours.steps)


def _call(loaded: LoadedModel, preprocessor: Preprocessor, photo: np.ndarray) -> Callable[[int], object]:
    session = open_session(loaded.proto.SerializeToString(), threads=1)
    feeds = preprocessor.make_feeds([preprocessor.prepare(photo)[0]])
    feeds |= other_feeds(loaded.proto, preprocessor.network.batch or 1, *feeds)
    run = partial(run_session, session, feeds, loaded.label)
    return lambda _: run()


def _rounds() -> Iterator[int]:
    deadline = cpu_time() + _SECONDS
    for number in range(_MOST_ROUNDS):
        yield number
        if cpu_time() > deadline:
            return
