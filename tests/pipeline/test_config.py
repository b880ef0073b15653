"""`--config`, `inspect --write-config`, and that the same input gives the same bytes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import nms_onnx
from nms_onnx import InputError, append, build, write_config
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from nms_onnx.importers.config import read_config
from nms_onnx.spec.settings import OPTIONS
from tests import builders, patches
from tests.support import DEMO, ROOT, cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team").mkdir()


def config(text):
    Path("team/c.toml").write_text(text)
    return "team/c.toml"


def as_bytes(result):
    return result.model.SerializeToString()


def test_flags_override_the_file_and_paths_start_from_it(capsys):
    Path("team/names.txt").write_text("\n".join("abcdef"))
    nms_onnx.write_head(DEMO, "team/head.toml")
    make_scene(0).image.save("team/photo.png")
    path = config(
        'conf = 0.4\nmax-det = 7\nclass_conf = {b = 0.6}\nmethod = "soft"\nsigma = 0.3\nmulti-label = true\n'
        'names = "names.txt"\nhead = "head.toml"\nimages = "photo.png"'
    )
    flags = ["--conf", "0.3", "--method", "greedy", "--no-multi-label", "--no-verify", "-o", "out.onnx", "--json"]
    status, out, err = cli(capsys, "append", DEMO, "--config", path, *flags)
    assert status == 0, err
    record = json.loads(out)["record"]
    wanted = {"conf": 0.3, "max_det": 7, "class_conf": {"1": 0.6}, "method": "greedy", "multi_label": False}
    assert wanted.items() <= record["settings"].items() and record["names"] == list("abcdef")
    assert read_config(path)["images"] == (Path("team/photo.png"),)
    with pytest.raises(InputError, match="would replace the input"):
        append(DEMO, path, config=path, force=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-dets = 3", "in team/c.toml: there is no option 'max-dets'. Did you mean 'max-det'?"),
        ("cascde = 'photos'", "Did you mean 'cascade'?"),
        ("conf = 7", "in team/c.toml: --conf cannot be 7"),
        ("conf = ", "not valid TOML"),
        ("sigma = 0.3", "--sigma sets how scores decay"),
        ("max_det = 1\nmax-det = 2", "twice"),
        ("output = 'a.onnx'", "Give it to the command"),
        ("images = 3", "a path in quotes"),
        ("images = 'nowhere'", "nowhere"),
        ("int8 = true", "names no photos"),
        ("cascade = true", "Give them with --cascade or --images"),
        ("int8-size = 320", "the size at which --int8 calibrates"),
        ("shape = [1, 2, 3]", "this command does not take"),
    ],
)
def test_a_bad_config_is_refused(text, cause, capsys):
    status, _, err = cli(capsys, "append", DEMO, "--config", config(text), "-o", "out.onnx")
    assert (status, cause in err, Path("out.onnx").exists()) == (2, True, False), err


def test_every_option_is_a_key():
    for key in OPTIONS:
        with pytest.raises(InputError, match=f"`{key}` cannot be|class"):
            append(DEMO, config=config(f"{key.replace('_', '-')} = [2020-01-01]"), verify=False)


@pytest.mark.parametrize(
    ("original", "options"),
    [
        (DEMO, {"input": "image", "size": 256, "classes": "star,1", "class_conf": {"star": 0.5}, "method": "soft"}),
        (DEMO, {"input": "image", "frame": "640x360", "target": "npu", "rounds": 4, "names": list("abcdef")}),
        (DEMO, {"input": "image", "tile": 320, "max_det": 300, "layout": "packed", "trim_padding": False}),
        (DEMO, {"group": ["odd=star,heart", "0,1"], "class_conf": "odd=0.5", "min_size": 4, "class_scores": True}),
        (DEMO, {"group": "g=a,b", "names": list("abcdef"), "input": "image", "crops": 32, "crop_margin": 0.1}),
        (DEMO, {"method": "none", "channels": "bgr"}),
        (DEMO, {"head": ROOT / "models" / "example-head.toml"}),
        (builders.nanodet(), {"head": "nanodet"}),
    ],
)
def test_a_written_config_gives_the_same_bytes(original, options):
    written = append(original, verify=False, **options)
    write_config(written, "team/c.toml")
    assert as_bytes(append(original, config="team/c.toml", verify=False)) == as_bytes(written)


def test_a_written_config_follows_a_retrained_models_classes():
    write_config(append(DEMO, classes="star", verify=False), "c.toml")
    retrained, names = onnx.load(DEMO), list(reversed(NAMES))
    onnx.helper.set_model_props(retrained, {"names": str(dict(enumerate(names)))})
    record = append(retrained, config="c.toml", verify=False).record
    assert (list(record.names), record.settings.classes) == (names, (str(names.index("star")),))


def test_build_and_split_take_a_config(capsys):
    built = build(shape=(1, 50, 2), names=["cat", "dog"], classes="dog", target="gpu", verify=False)
    write_config(built, "build.toml")
    assert cli(capsys, "build", "--config", "build.toml", "-o", "nms.onnx").status == 0
    assert Path("nms.onnx").read_bytes() == as_bytes(built)
    first = nms_onnx.split(DEMO, "first", size=160, conf=0.4)
    write_config("first", "split.toml")
    assert cli(capsys, "split", DEMO, "--config", "split.toml", "-o", "second").status == 0
    assert first.post.read_bytes() == Path("second/post.onnx").read_bytes()
    with pytest.raises(InputError, match="sets 'head', which this command does not take"):
        build(config="split.toml")


def test_write_config_loses_nothing(capsys):
    path = patches.saved(Path("m.onnx"))
    for arguments, cause in [
        ([path, "--write-config", config("# mine")], "may hold your edits"),
        ([path, "--write-config", "c.toml", "--conf", "0.5"], "Leave out --conf"),
        ([DEMO, "--write-config", "c.toml"], "not written by nms-onnx"),
    ]:
        status, _, err = cli(capsys, "inspect", *arguments)
        assert (status, cause in err) == (2, True), err
    assert (Path("team/c.toml").read_text(), Path("c.toml").exists()) == ("# mine", False)


def test_the_settings_of_json_can_be_given_back(capsys):
    flags = "--input image --frame 320x240 --classes star --method soft --sigma 0.2 --no-verify -o out.onnx --json"
    settings = json.loads(cli(capsys, "append", DEMO, *flags.split()).out)["record"]["settings"]
    assert append(DEMO, settings=settings, verify=False).settings == nms_onnx.inspect("out.onnx").settings
    for wrong, cause in [({"cnof": 0.5}, "Did you mean 'conf'"), ({"conf": "0.5"}, "not as --json prints")]:
        with pytest.raises(InputError, match=cause):
            append(DEMO, settings=settings | wrong)


def test_another_process_and_path_give_the_same_bytes():
    shutil.copy(DEMO, "team/copy.onnx")
    command = "nms_onnx append team/copy.onnx --classes star,heart -o out.onnx"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", *command.split()], env=environment, check=True, capture_output=True)
    here = append(DEMO, classes="heart,star", verify=False)
    assert Path("out.onnx").read_bytes() == as_bytes(here)
