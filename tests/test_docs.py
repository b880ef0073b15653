"""Every ```sh and ```python block of the docs runs, in order, and every link and flag in them exists."""

import json
import re
import shlex
import shutil
import tomllib
from inspect import Signature, signature

import numpy as np
import pytest
import typer

import nms_onnx
from nms_onnx.cli import app
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from tests.support import ROOT, cli
from tests.videos import write_video

PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_PAGES = sorted((ROOT / "nms_onnx").rglob("README.md"))


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the docs' examples take for granted."""
    folder = tmp_path_factory.mktemp("docs")
    shutil.copy(ROOT / "models" / "shapes.onnx", folder / "model.onnx")
    nms_onnx.append(folder / "model.onnx", folder / "model_nms.onnx")
    (folder / "photos").mkdir()
    labels = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES)]}
    for seed in range(24):
        scene = make_scene(seed)
        scene.image.save(folder / "photos" / f"{seed}.jpg", quality=95)
        labels["images"].append({"id": seed, "file_name": f"{seed}.jpg", "width": 320, "height": 320})
        for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.classes.tolist(), strict=True):
            with (folder / "photos" / f"{seed}.txt").open("a") as rows:
                print(label, (x1 + x2) / 640, (y1 + y2) / 640, (x2 - x1) / 320, (y2 - y1) / 320, file=rows)
            box = {"image_id": seed, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            labels["annotations"].append(box | {"id": len(labels["annotations"]) + 1})
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "data.yaml").write_text(f"val: photos\nnames: {list(NAMES)}\n")
    write_video(folder / "clip.mp4", [np.asarray(make_scene(seed).image) for seed in range(3)])
    shutil.copy(folder / "photos" / "0.jpg", folder / "photo.jpg")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")], ids=lambda page: page.name)
def test_examples_run(page, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = {}
    for language, code in blocks(page, "sh", "python"):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "nms-onnx", line
            outcome = cli(capsys, *arguments)
            assert outcome.status == 0, (line, outcome.err)


@pytest.mark.parametrize("page", PAGES + CODE_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_flag_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    flags = {option.opts[0] for command in commands for option in command.params if option.opts[0].startswith("-")}
    assert len(flags) > 30
    assert {flag for flag in flags if not re.search(rf"{flag}\b", text)} == set()


def test_the_python_signatures_are_true():
    text = "".join(code for _, code in blocks(ROOT / "docs" / "python.md", "text"))
    shown = dict(re.findall(r"^(\w+)\((.*?)\)(?: +->|$)", text, re.S | re.M))
    del shown["detector"]
    assert len(shown) > 12
    for name, parameters in shown.items():
        bare = [each.replace(annotation=each.empty) for each in signature(getattr(nms_onnx, name)).parameters.values()]
        assert f"({' '.join(parameters.split())})" == str(Signature(bare)).replace("'", '"'), name


def test_the_worked_example_is_the_example_file_and_fits():
    example = ROOT / "models" / "example-head.toml"
    ((_, shown),) = blocks(ROOT / "docs" / "heads.md", "toml")
    assert tomllib.loads(shown) == tomllib.loads(example.read_text())
    photo = make_scene(0).image
    own, preset = (nms_onnx.append(ROOT / "models" / "shapes.onnx", head=head).model for head in (example, None))
    assert nms_onnx.Detector(own)(photo).boxes.tolist() == nms_onnx.Detector(preset)(photo).boxes.tolist() != []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*-m pytest.*$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
