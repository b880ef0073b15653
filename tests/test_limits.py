"""Input past a limit in docs/limits.md is refused before any large allocation, and a lack of memory is named."""

import errno
import json
import re
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from PIL import Image

import nms_onnx
from nms_onnx.core import limits
from nms_onnx.core.out_of_memory import is_out_of_memory
from tests import builders
from tests.builders import Net
from tests.support import cli, saved

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is set with Linux's RLIMIT_DATA")
TOO_MANY_NAMES = [f"c{number}" for number in range(limits.MAX_CLASSES + 2)]
TOO_MANY_LABELS = range(limits.MAX_LABELS + 1)


@contextmanager
def room_for(megabytes):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def single_level(size, stride, classes):
    net = Net(size, strides=(2,))
    logits = net.conv(net.image, 3, 4 + classes, stride=stride)
    return net.model([logits.reshape(1, 4 + classes, -1).apply("Sigmoid")])


def model(build, *arguments, **options):
    return lambda path: saved(build(*arguments, **options), path)


def text(make):
    return lambda path: path.write_text(make())


def zeros(size):
    def write(path):
        with path.open("wb") as stream:
            stream.truncate(size)

    return write


def written(**options):
    return lambda path: nms_onnx.append(builders.yolov8(), path, verify=False, **options)


def photos(path):
    path.mkdir()
    Image.new("RGB", (96, 64)).save(path / "a.png")


def yolo_labels(path):
    path.mkdir()
    (path / "a.txt").write_text("".join(f"0 0.5 0.5 0.1 0.1{number:05}\n" for number in TOO_MANY_LABELS))


def coco_labels():
    boxes = [{"id": n + 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9 + n / 1e4]} for n in TOO_MANY_LABELS]
    images = [{"id": 1, "file_name": "a.png", "width": 96, "height": 64}]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "0"}]})


def listing(path):
    zeros(limits.MAX_LIST_BYTES + 1)(path.with_name("val.txt"))
    path.write_text("val: val.txt\nnames: [a, b, c]\n")


FILES = {
    "small.onnx": model(builders.yolov8),
    "free.onnx": model(builders.yolov8, size=None, batch=None),
    "segment.onnx": model(builders.yolov8, task="segment"),
    "batch.onnx": model(builders.yolov8, batch=1000, size=(4096, 4096)),
    "wide.onnx": model(builders.yolov8, size=(100_000, 64)),
    "classes.onnx": model(builders.yolov8, classes=100_010, size=(32, 32)),
    "cells.onnx": model(single_level, (8192, 8192), 2, 1),
    "scores.onnx": model(single_level, (8192, 8192), 8, 5000),
    "ours.onnx": written(),
    "tiled.onnx": written(input="image", tile=32),
    "names.txt": text(lambda: "\n".join(TOO_MANY_NAMES)),
    "names.json": text(lambda: json.dumps(TOO_MANY_NAMES)),
    "names.py": text(lambda: f"names = {TOO_MANY_NAMES}"),
    "names.yaml": text(lambda: "names:\n" + "".join(f"  - {name}\n" for name in TOO_MANY_NAMES)),
    "names.pbtxt": text(lambda: "".join(f"item {{ id: {n} name: '{x}' }}\n" for n, x in enumerate(TOO_MANY_NAMES, 1))),
    "long.txt": zeros(limits.MAX_TEXT_BYTES + 1),
    "long.toml": zeros(limits.MAX_TEXT_BYTES + 1),
    "long.json": zeros(limits.MAX_COCO_BYTES + 1),
    "long-list.yaml": listing,
    "crowd.json": text(coco_labels),
    "crowd": yolo_labels,
    "photos": photos,
    "wide.png": lambda path: Image.new("1", (limits.MAX_PHOTO_SIDE + 1, 1)).save(path),
    "large.png": lambda path: Image.new("1", (2000, 2000)).save(path),
    "wide.y4m": lambda path: path.write_bytes(b"YUV4MPEG2 W32770 H2 F25:1 Cmono\nFRAME\n" + bytes(65540)),
}
CASES = [
    ("append small.onnx --max-det 1000000000", limits.MAX_DETECTIONS),
    ("append small.onnx --target gpu --candidates 1000000", limits.MAX_CANDIDATES),
    ("append small.onnx --target npu --candidates 4096", 2048),
    ("append small.onnx --target gpu --rounds 257", limits.MAX_ROUNDS),
    ("append small.onnx --batch 1025", limits.MAX_BATCH),
    ("append small.onnx --input image --frame 30000x30000", limits.MAX_PHOTO_PIXELS),
    ("append small.onnx --input image --tile 4097", limits.MAX_TILE_SIDE),
    ("append small.onnx --input image --tile 32 --frame 4000x4000", limits.MAX_TILES),
    ("append segment.onnx --masks 513", limits.MAX_MASK_SIDE),
    ("append segment.onnx --masks 512 --max-det 2000", limits.MAX_MASK_BYTES),
    ("append free.onnx --size 100000", limits.MAX_NETWORK_SIDE),
    ("append batch.onnx", limits.MAX_NETWORK_PIXELS),
    ("append wide.onnx", limits.MAX_NETWORK_SIDE),
    ("append classes.onnx", limits.MAX_CLASSES),
    ("append cells.onnx --head yolov8", limits.MAX_BOXES),
    ("append scores.onnx --head yolov8", limits.MAX_SCORES),
    ("append small.onnx --names long.txt", limits.MAX_TEXT_BYTES),
    ("append small.onnx --head long.toml", limits.MAX_TEXT_BYTES),
    *((f"append small.onnx --names {name}", limits.MAX_CLASSES) for name in FILES if name.startswith("names.")),
    ("build -o out.onnx --shape 1,5000001,1", limits.MAX_BOXES),
    ("build -o out.onnx --shape 1024,8400,1203", limits.MAX_SCORES),
    ("split small.onnx -o out --size 8192 --batch 1024", limits.MAX_NETWORK_PIXELS),
    ("bench free.onnx --size 8192 --batch 1024", limits.MAX_NETWORK_PIXELS),
    ("triton ours.onnx -o out --max-batch 1025", limits.MAX_BATCH),
    ("detect ours.onnx photos --threads 1025", limits.MAX_THREADS),
    ("detect ours.onnx wide.png", limits.MAX_PHOTO_SIDE),
    ("detect ours.onnx wide.y4m", limits.MAX_PHOTO_SIDE),
    ("detect tiled.onnx large.png", limits.MAX_TILES),
    ("eval ours.onnx --images photos --labels long.json", limits.MAX_COCO_BYTES),
    ("eval ours.onnx --images photos --labels crowd.json", limits.MAX_LABELS),
    ("tune ours.onnx --images photos --labels crowd", limits.MAX_LABELS),
    ("eval ours.onnx --data long-list.yaml", limits.MAX_LIST_BYTES),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("past")


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Makes the files that a command names, and runs it with little memory to spare."""
    monkeypatch.chdir(folder)

    def run_command(command, megabytes):
        words = shlex.split(command)
        for name in FILES.keys() & set(words):
            if not Path(name).exists():
                FILES[name](Path(name))
        with room_for(megabytes):
            return cli(capsys, *words)

    return run_command


@pytest.mark.parametrize(("command", "limit"), CASES, ids=[command for command, _ in CASES])
def test_refused(command, limit, run):
    if "y4m" in command:
        pytest.importorskip("av")
    status, _, error = run(command, 2000)
    assert status == 2, error
    assert str(limit) in re.findall(r"\d+", error.replace(",", "")), error


def test_arrays_are_refused():
    count = limits.MAX_BOXES + 1
    for function in (nms_onnx.batched_nms, nms_onnx.suppress):
        with pytest.raises(nms_onnx.InputError, match="limit"):
            function(np.zeros((count, 4), np.float32), np.zeros(count, np.float32))


def test_every_limit_is_stated():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            forms = [f"{value:,}", f"{value / 2**20:g} MB", f"{value / 2**30:g} GB"]
            assert any(form in page for form in forms), name


@pytest.mark.parametrize(
    "command",
    [
        "append free.onnx -o out.onnx --size 8192 --batch 4",
        "split free.onnx -o out --size 8192 --batch 4",
        "bench free.onnx --size 8192 --batch 4",
    ],
)
def test_running_out_of_memory_is_reported_as_that(command, run):
    status, _, error = run(command, 200)
    assert (status, error[:20]) == (2, "error: out of memory")


def test_libraries_own_words_for_it_are_known():
    assert is_out_of_memory(OSError(errno.ENOMEM, "Cannot allocate memory"))
    assert is_out_of_memory(RuntimeError("can't start new thread"))
    assert is_out_of_memory(DecodeError("Error parsing message with type 'onnx.ModelProto': Arena alloc failed"))
    assert not is_out_of_memory(DecodeError("Error parsing message: Wire format was corrupt"))
    assert not is_out_of_memory(OSError(errno.ENOSPC, "No space left on device"))
