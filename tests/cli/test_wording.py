"""What a new user reads: help, notes, and errors in the words of whoever called."""

import pytest

from nms_onnx.base.errors import in_callers_words
from nms_onnx.demo.scenes import make_scene
from tests import builders
from tests.support import cli


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Give photos with --images.", "Give photos with `images`."),
        ("--size cannot be 0.", "size cannot be 0."),
        ("Add --runtime-thresholds, or --split train.", 'Add runtime_thresholds=True, or split="train".'),
    ],
)
def test_keywords_do_not_read_as_plain_words(written, read):
    assert in_callers_words(written) == read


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
