"""Mutated input gives a result or one of our two errors, never a traceback. NMS_ONNX_FUZZ multiplies the rounds."""

import json
import os
import random
from contextlib import suppress

import pytest
from msgspec import to_builtins
from onnx import helper

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.importers.families import PRESETS, preset_forms, preset_names, read_forms
from nms_onnx.ir import topology
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec import record as metadata
from nms_onnx.spec.names import read_numbered_names, stored_names
from nms_onnx.spec.settings import Settings, parse_settings
from tests import builders

SCALE = int(os.environ.get("NMS_ONNX_FUZZ", 1))
ODD_VALUES = [
    *(
        None,
        True,
        0,
        1,
        2,
        3,
        -1,
        64,
        10**30,
        0.5,
        -0.0,
        float("nan"),
        float("inf"),
        b"x",
        "",
        " ",
        "1",
        "x",
        "é\0",
        "1e9",
    ),
    *("1x", "3,4", "a=b", "0=1", "²", "rows", "map", "centre", "first", "gpu", "image", "softmax", "packed", "pair"),
    *(
        [],
        [0],
        [8],
        [1, 2],
        [[1]],
        [[[1, 2]]],
        [None],
        ["box"],
        ["box", "classes", "masks"],
        {},
        {"a": 1},
        {0: 0.5},
        [{}],
    ),
]


def rounds(count):
    """Run a test once for each seed."""
    return pytest.mark.parametrize("seed", range(count * SCALE))


def mutated_bytes(data, chance, spare=b"\x00\x01\x7f\x80\xff\"'[]{}=,:.-\n\\ 019e"):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 6])] = chance.choices(spare, k=chance.choice([0, 1, 1, 1, 2]))
    return bytes(data)


def mutated_tree(tree, chance):
    """A copy with one value, at any depth, replaced or removed."""
    if not isinstance(tree, dict | list | tuple) or not tree or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    copy = dict(tree) if isinstance(tree, dict) else list(tree)
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated_tree(copy[key], chance)
    return copy


@rounds(5)
def test_parsers(seed, tmp_path):
    chance, refused = random.Random(seed), 0
    names = {
        "a.txt": b"0 cat\n1 dog\n",
        "a.json": b'{"0": "cat", "1": "\\u732b"}',
        "a.csv": b'id,name\n1,"cat"\n3,dog\n',
        "a.pbtxt": b"item { id: 1 name: 'cat' }\nitem { id: 2 display_name: 'dog' }",
        "a.py": b"NAMES = {0: 'cat', 1: 'dog'}",
        "a.yaml": b"names: &n\n  0: cat\n  1: dog",
    }
    for _ in range(100):
        (tmp_path / "head.toml").write_bytes(
            mutated_bytes((PRESETS / f"{chance.choice(preset_names())}.toml").read_bytes(), chance)
        )
        file = chance.choice(list(names))
        (tmp_path / file).write_bytes(mutated_bytes(names[file], chance))
        options = {key: chance.choice(ODD_VALUES) for key in chance.sample(Settings.__struct_fields__, 2)}
        stored_names({"names": mutated_bytes(b"{0: 'cat', 1: 'dog'}", chance).decode("latin-1")})
        for parse, *arguments in (
            (read_forms, tmp_path / "head.toml"),
            (read_forms, "yolov5-raw", chance.choice(ODD_VALUES)),
            (read_numbered_names, tmp_path / file),
            (parse_settings, options),
        ):
            try:
                parse(*arguments)
            except InputError:
                refused += 1
    assert 100 < refused < 400


@rounds(8)
def test_heads_against_models(seed):
    """Whatever head is accepted must verify."""
    chance, preset = random.Random(seed), list(builders.FAMILIES)[seed % len(builders.FAMILIES)]
    host = builders.FAMILIES[preset]()
    fitted = to_builtins(nms_onnx.inspect(host, head=preset).head)
    accepted = 0
    for _ in range(12):
        other = to_builtins(chance.choice(preset_forms(chance.choice(preset_names()))).head)
        key = chance.choice(list(other))
        head = mutated_tree(fitted, chance) if chance.random() < 0.5 else fitted | {key: other[key]}
        with suppress(InputError):
            result = nms_onnx.append(host, head=head if isinstance(head, dict) else {})
            accepted += 1
            assert not result.pushdown.fell_back
    assert accepted


@rounds(2)
def test_metadata(seed):
    chance, host = random.Random(seed), builders.yolov8(task=["pose", "segment"][seed % 2], names=["a", "b", "c"])
    model = nms_onnx.append(host, class_conf={1: 0.3}, input=["tensor", "image", "image", "tensor"][seed % 4]).model
    record, refused = json.loads(topology.metadata_of(model)[metadata.KEY]), 0
    for _ in range(30):
        helper.set_model_props(
            model, {metadata.KEY: json.dumps(mutated_tree(record, chance), default=str, skipkeys=True)}
        )
        for use in (
            lambda: nms_onnx.verify(host, model),
            lambda: nms_onnx.Detector(model)(generate_pictures(1, (50, 40))),
        ):
            try:
                use()
            except (InputError, VerificationError):
                refused += 1
    assert 10 < refused < 60


@rounds(1)
def test_models(seed, tmp_path, always_push):
    """Damage to a model's structure, which is where its weights are not. Most of it is refused."""
    chance, verified = random.Random(seed), 0
    for preset in chance.choices(list(builders.FAMILIES), k=80):
        host = builders.FAMILIES[preset](batch=chance.choice([1, None]))
        part = chance.choice([*host.graph.node, *host.graph.input, *host.graph.output, *host.opset_import] * 3
                             + [each for each in host.graph.initializer if each.ByteSize() < 80])  # fmt: skip
        with suppress(Exception):  # most random changes do not parse
            part.ParseFromString(mutated_bytes(part.SerializeToString(), chance, bytes(range(12)) + b"\xffA_"))
        (tmp_path / "model.onnx").write_bytes(host.SerializeToString())
        with suppress(InputError):
            assert nms_onnx.append(tmp_path / "model.onnx", head=preset).verification.detections
            verified += 1
    assert verified >= 3
