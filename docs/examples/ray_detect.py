"""Run a Detector over a folder of photos with Ray Data, and write one line of JSON for each photo.

    python ray_detect.py model_nms.onnx photos/ results/ [--workers 8]

Ray joins the cluster that RAY_ADDRESS names, or else starts on this machine. Every node must see both folders.
"""

import argparse
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from nms_onnx import Detector, InputError
from nms_onnx.runtime.media.photos import find_photos

PHOTOS_PER_TASK = 32
# Stated, since no type can be inferred from a batch in which nothing was found.
SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "error": pa.string(),
        "labels": pa.list_(pa.string()),
        "scores": pa.list_(pa.float32()),
        "boxes": pa.list_(pa.list_(pa.float32())),
        "capped": pa.bool_(),
        "inexact": pa.bool_(),
    }
)


class Detect:
    """One for each worker, which opens the model once and reads its own photos."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        return pa.Table.from_pylist([{"path": path} | self.describe(path) for path in batch["path"]], SCHEMA)

    def describe(self, path: str) -> dict[str, Any]:
        try:
            found = self.detector(path)
        except InputError as error:  # one damaged photo should not end the job
            return {"error": str(error)}
        return {
            "labels": found.labels,
            "scores": found.scores,
            "boxes": found.boxes.tolist(),
            "capped": found.capped,  # --max-det was reached, so the photo may hold more
            "inexact": found.inexact,
        }


def detect_all(model: Path, photos: Path, workers: int) -> ray.data.Dataset:
    detector = Detector(model.read_bytes(), threads=1)  # as bytes, it travels to the workers
    paths = [{"path": str(path.absolute())} for path in find_photos(photos)]
    return ray.data.from_items(paths, override_num_blocks=-(-len(paths) // PHOTOS_PER_TASK)).map_batches(
        Detect,
        fn_constructor_args=(detector,),
        batch_size=PHOTOS_PER_TASK,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers),
        num_cpus=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "photos", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=8, help="the most workers, of one core each")
    arguments = parser.parse_args()
    if arguments.results.exists():
        parser.error(f"{arguments.results} exists, and Ray would add to it. Name a new folder.")
    try:
        dataset = detect_all(arguments.model, arguments.photos, arguments.workers)
    except (InputError, OSError) as error:
        parser.error(str(error))
    dataset.write_json(str(arguments.results.absolute()))
