"""What `--crops 112x112` adds to a 1080p frame (docs/crops.md).

    python -m scripts.benchmarks.crops ZOO [whole] [sizes]

Times are median CPU milliseconds on one thread, taken in turns. `whole` runs YuNet with and without crops on mosaics of
the zoo's photos, in which it finds ten faces or, on a blank frame, none. `sizes` runs the part that cuts the crops
alone, on ten given squares.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import interleave
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.buffers import encode_photo
from nms_onnx.spec.crops import list_template
from nms_onnx.verification.crops import from_rows
from scripts.benchmarks.harness import make_parser, print_header, print_row, read_frames

MODEL, SIZE, COUNT, ROUNDS = "models/yunet_n_dynamic.onnx", (112, 112), 10, 150
KINDS = {"boxes": {}, "aligned": {"align": "arcface"}}
SIDES = (60, 150, 300, 600)


def write_model(zoo: Path, **options: object) -> Result:
    return nms_onnx.append(zoo / MODEL, input="image", max_det=COUNT, verify=False, **options)


def make_mosaic(zoo: Path) -> np.ndarray:
    photos = read_frames(zoo, (480, 360), 12)
    return np.vstack([np.hstack(photos[start : start + 4]) for start in (0, 4, 8)])


def make_call(model: bytes, feeds: dict[str, np.ndarray]) -> Callable[[object], list[np.ndarray]]:
    session = open_session(model, threads=1)
    needed = {value.name: feeds[value.name] for value in session.get_inputs()}
    return lambda _: session.run(None, needed)


def time_calls(calls: dict[object, Callable]) -> list[float]:
    """Each call's time, from its ratio to the first's in the same round, which drift affects least."""
    timings = list(interleave(calls, range(ROUNDS), clock=process_time).values())
    return [timings[0].median_ms / timing.ratio for timing in timings]


def time_whole(zoo: Path) -> None:
    print_header("Frame", "Crops", "Found", "Without, ms", "Added, ms", text=2)
    write, mosaic = partial(write_model, zoo, conf=0.1), make_mosaic(zoo)
    models = {"none": write()} | {kind: write(crops=SIZE, **options) for kind, options in KINDS.items()}
    for label, frame in (("faces", mosaic), ("blank", np.zeros_like(mosaic))):
        calls = {kind: make_call(x.model.SerializeToString(), {"image": frame[None]}) for kind, x in models.items()}
        plain, *others = time_calls(calls)
        for kind, time in zip(KINDS, others, strict=True):
            print_row(label, kind, len(calls[kind](0)[-1]), f"{plain:.2f}", f"{time - plain:.2f}")


def place_squares(side: int) -> dict[str, np.ndarray]:
    """Outputs with ten squares across the frame, each with the keypoints of a face that leans by 0.2 radians."""
    centres = np.linspace(400 + 400j, 1500 + 700j, COUNT)[:, None]
    corners = centres + np.array([-1 - 1j, 1 + 1j]) * side / 2
    points = centres + (np.array(list_template("arcface", SIZE)) / SIZE - 0.5) @ [1, 1j] * side * np.exp(0.2j)
    boxes, keypoints = (np.dstack([x.real, x.imag]).astype(np.float32)[None] for x in (corners, points))
    return {"det_boxes": boxes.reshape(1, -1, 4), "det_keypoints": keypoints, "det_scores": np.ones((1, COUNT), "f4")}


def time_sizes(zoo: Path) -> None:
    print_header("Format", "Crops", *(f"{side} px" for side in SIDES), text=2)
    for name in ("rgb", "nv12"):
        for kind, options in KINDS.items():
            result = write_model(zoo, crops=SIZE, frame_format=name, **options)
            image = {"image": encode_photo(make_mosaic(zoo), result.settings, result.settings.geometry)[None]}
            alone = from_rows(result.loaded, place_squares(1)).proto.SerializeToString()
            times = time_calls({side: make_call(alone, image | place_squares(side)) for side in SIDES})
            print_row(name, kind, *(f"{time:.2f}" for time in times))


PARTS = {"whole": time_whole, "sizes": time_sizes}

if __name__ == "__main__":
    arguments = make_parser(__doc__, PARTS).parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.zoo)
