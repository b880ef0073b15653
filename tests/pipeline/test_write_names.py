"""`inspect --write-names`."""

import json
from pathlib import Path

import onnx
import pytest

import nms_onnx
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from tests.support import DEMO, cli


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_lines():
    *lines, rest = Path("labels.txt").read_bytes().decode().split("\n")
    assert not rest
    return lines


@pytest.mark.parametrize("options", [{}, {"group": "both=#0,#2"}, {"classes": "#2"}])
def test_a_class_number_is_the_line_of_its_name(capsys, options):
    nms_onnx.append(DEMO, "m.onnx", verify=False, **options)
    outcome = cli(capsys, "inspect", "m.onnx", "--write-names", "labels.txt", "--json")
    assert json.loads(outcome.out)["path"] == "labels.txt"
    found, lines = nms_onnx.Detector("m.onnx", threads=1)(make_scene(5).image), read_lines()
    assert [lines[number] for number in found.classes] == found.labels != []
    assert lines == (["both", NAMES[1], *NAMES[3:]] if "group" in options else list(NAMES))


def test_a_split_folder_has_names_too():
    nms_onnx.split(DEMO, "halves")
    nms_onnx.write_names("halves", "labels.txt")
    assert read_lines() == list(NAMES)


def test_unusual_names_are_written_as_they_are():
    names = ["30 km/h", "猫", "a\tb", "# 1", "猫"]
    nms_onnx.write_names(nms_onnx.build(names=names, verify=False), "labels.txt")
    assert read_lines() == names


@pytest.mark.parametrize("name", ["a\nb", "a\r", "a\u2028b", "a\x85b", "a\0b", "", " "])
def test_a_name_that_no_line_can_hold_is_refused(name):
    with pytest.raises(nms_onnx.InputError, match="class 1 is named"):
        nms_onnx.write_names(nms_onnx.build(names=["cat", name], verify=False), "labels.txt")
    assert not list(Path().iterdir())


def test_classes_without_names_get_their_numbers():
    model = onnx.load(DEMO)
    del model.metadata_props[:]
    summary = nms_onnx.write_names(nms_onnx.append(model, verify=False), "labels.txt")
    assert read_lines() == list(map(str, range(len(NAMES)))) and "no class names" in summary


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["m.onnx", "--write-names", "mine.txt"], "mine.txt exists"),
        (["m.onnx", "--write-names", "m.onnx"], "m.onnx exists"),
        (["m.onnx", "--write-names", "absent/labels.txt"], "cannot write"),
        (["m.onnx", "--write-names", "labels.txt", "--group", "pet=cat,dog"], "Leave out --group"),
        (["m.onnx", "--write-names", "labels.txt", "--write-head", "head.toml"], "Leave out --write-head"),
        (["nameless.onnx", "--write-names", "labels.txt"], "again with --names"),
        ([DEMO, "--write-names", "labels.txt"], "Run `nms-onnx append` on it first"),
    ],
)
def test_a_refusal_changes_no_file(capsys, arguments, advice):
    nms_onnx.build("m.onnx", names=["cat", "dog"], verify=False)
    nms_onnx.build("nameless.onnx", verify=False)
    Path("mine.txt").write_text("my names\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(capsys, "inspect", *arguments)
    assert outcome.status == 2 and advice in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
