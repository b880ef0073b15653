"""What a new user reads: help, notes, and errors in the words of whoever called."""

import pickle

import pytest

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.core.errors import InputError, Message, with_flags
from tests import builders
from tests.support import cli


@pytest.mark.parametrize(
    ("template", "in_python", "in_a_shell"),
    [
        ("Give photos with {--images}.", "Give photos with `images`.", "Give photos with --images."),
        ("{--max-det 5} or {--size 640x384}", 'max_det=5 or size="640x384"', "--max-det 5 or --size 640x384"),
        ("{--force True}, {--no-verify}", "force=True, verify=False", "--force, --no-verify"),
    ],
)
def test_options_are_named_in_the_callers_words(template, in_python, in_a_shell):
    error = InputError(Message("in {}: {}", "a.onnx", InputError(Message(template))))
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (str(each), with_flags(each)) == (f"in a.onnx: {in_python}", f"in a.onnx: {in_a_shell}")


@pytest.mark.parametrize("folder", ["run --size 2", "{--force True} {}", "a --no-verify b"])
def test_a_path_that_looks_like_an_option_stays_as_it_is(folder, tmp_path, capsys):
    path = tmp_path / folder / "best.onnx"
    path.parent.mkdir()
    path.write_bytes(builders.nanodet().SerializeToString())
    with pytest.raises(InputError, match='head="nanodet"') as caught:
        nms_onnx.append(path)
    in_a_shell = cli(capsys, "append", path).err
    assert str(path) in str(caught.value) and str(path) in in_a_shell and "--head nanodet" in in_a_shell


def test_no_command_has_its_summary_cut_short(capsys):
    commands = cli(capsys, "--help").out.partition("Commands:")[2]
    assert "append" in commands and "..." not in commands


def test_a_model_given_last_is_named(capsys):
    outcome = cli(capsys, "detect", "photo.jpg", "best.onnx")
    assert (outcome.status, "give best.onnx before photo.jpg" in outcome.err) == (2, True)


def test_files_that_append_passes_over_are_counted(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(builders.yolov8().SerializeToString())
    make_scene(0).image.save(tmp_path / "photo.jpg")
    for name in ("photo.txt", "shot.cr2"):
        (tmp_path / name).write_text("x")
    outcome = cli(capsys, "append", tmp_path / "m.onnx", "--images", tmp_path)
    assert (outcome.status, "not photos: 1, such as" in outcome.err, "shot.cr2" in outcome.err) == (0, True, True)
