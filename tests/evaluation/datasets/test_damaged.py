"""Damaged label files are read or refused, never a crash. NMS_ONNX_FUZZ_ROUNDS makes the search longer."""

import json
import os
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from nms_onnx import Detections, InputError
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.datasets import data_yaml
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.overlaps import choose_iou_types, overlaps_of
from nms_onnx.runtime.masks import Crop
from nms_onnx.runtime.media.photos import find_photos
from nms_onnx.spec.tasks import TASKS

ROUNDS = int(os.environ.get("NMS_ONNX_FUZZ_ROUNDS", "100"))
SIZE = (40, 30)
WORDS = ["-1", "0", "1e308", "nan", "NaN", "null", "[]", "{}", '""', "true", "9" * 30, "é", "*", "&a", "\n"]

OBJECT = {"image_id": 1, "category_id": 1, "bbox": [2, 2, 20, 20], "area": 200, "keypoints": [5, 5, 2, 9, 9, 1]}
OUTLINES = [
    [[2, 2, 22, 2, 22, 22]],
    {"size": [30, 40], "counts": [62, 20, 1118]},
    {"size": [30, 40], "counts": "n1d0nR1"},
]
FILES = {
    "labels.json": json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 40, "height": 30}],
            "categories": [{"id": 1, "name": "cat", "supercategory": "pet"}],
            "annotations": [OBJECT | {"segmentation": outline} for outline in OUTLINES],
        }
    ),
    "data.yaml": "path: gone\nval: [images, list.txt]\nnc: 1\nnames:\n  0: cat\nkpt_shape: [2, 3]\n",
    "boxes.yaml": "val: images\nnames: [cat]\n",
    "list.txt": "./images/a.jpg\n",
    "labels/a.txt": "0 0.3 0.4 0.5 0.6\n0 0.1 0.1 0.6 0.1 0.6 0.7 0.1 0.7\n"
    "0 0 0 0.5 0 0 1\n0 0.3 0.3 0.4 0.4 0.1 0.2 2 0.3 0.3 1\n",
}


class Crops(list):
    size = SIZE


def damage(text, rng):
    words = re.findall(r"[\w.]+|.", text, re.S)
    for _ in range(rng.randint(1, 2)):
        words[rng.randrange(len(words))] = rng.choice(
            [*WORDS, "", rng.choice(words).strip("/.")]
        )  # no way out of the folder
    return "".join(words)


def score(data):
    objects = data.objects(data.photos[0], SIZE)
    for task in TASKS.values():
        box = [12, 12, 20, 20, 0.1] if task.rotated else [2, 2, 22, 22]
        points, masks = np.full((1, data.keypoint_count or 1, 2), 5), Crops([Crop(2, 2, np.ones((20, 20), bool))])
        found = Detections([box], [0.9], [0], None, points, masks)
        head = SimpleNamespace(task=task, keypoints=SimpleNamespace(count=len(points[0])))
        for iou_type in choose_iou_types(head, data):
            scorer = Scorer(iou_type, len(data.categories) or 1)
            scorer.add(found, objects, overlaps_of(iou_type, found, objects))
            assert 0 <= (summarise(scorer.table()).ap or 0) <= 100


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("victim", "description"),
    [("labels.json", None), ("data.yaml", "data.yaml"), ("labels/a.txt", "data.yaml"), ("labels/a.txt", "boxes.yaml")],
)
def test_damaged_labels_are_scored_or_refused(tmp_path, monkeypatch, victim, description):
    def only_here(paths, notes):
        assert all(path.resolve().is_relative_to(tmp_path.resolve()) for path in paths)
        return find_photos(paths, notes)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(data_yaml, "find_photos", only_here)
    for name, text in (FILES | {"images/a.jpg": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    given = (None, None, tmp_path / description) if description else (tmp_path / "images", tmp_path / victim, None)
    rng, outcomes = random.Random(0), Counter()
    for _ in range(ROUNDS):
        (tmp_path / victim).write_text(damage(FILES[victim], rng), "utf-8")
        try:
            score(open_data_set(*given, None))
            outcomes["scored"] += 1
        except InputError:
            outcomes["refused"] += 1
    assert min(outcomes["scored"], outcomes["refused"]) >= ROUNDS // 20, outcomes
