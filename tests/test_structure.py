"""The public names, and the direction of imports."""

import ast
import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nms_onnx
from nms_onnx.runtime.arrays import textbook

PACKAGE = Path(nms_onnx.__file__).parent
# A folder may import only from itself and earlier ones.
LAYERS = [
    *("core", "spec", "ir", "reference", "runtime", "passes", "verification", "importers", "emit", "pipeline"),
    *("evaluation", "cli", "__main__", "__init__"),
]
# The reference and its checks share no logic with the code that emits graphs.
APART = {"emit": ("reference", "verification")}


def layer(module):
    return LAYERS.index(module.split(".")[0])


def imports():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nms_onnx"):
                for name in (each.name for each in node.names if each.name != "__version__"):
                    yield module, f"{node.module}.{name}".removeprefix("nms_onnx.")


def test_imports_run_one_way():
    found = list(imports())
    assert len(found) > 100
    assert [(module, name) for module, name in found if layer(name) > layer(module)] == []
    assert [(module, name) for module, name in found if name.startswith(APART.get(module.split(".")[0], ()))] == []
    assert [(module, name) for module, name in found if name.split(".")[-1].startswith("_")] == []


def test_public_names():
    first_release = {"Detections", "Detector", "InputError", "VerificationError", "append", "batched_nms", "bench"}
    first_release |= {"build", "evaluate", "inspect", "nms", "verify", "write_head", "write_triton_repository"}
    assert first_release | {"Result", "Settings", "Head", "split", "suppress", "tune"} <= set(nms_onnx.__all__)
    assert [name for name in nms_onnx.__all__ if getattr(nms_onnx, name).__name__ != name] == []
    assert [name for name in nms_onnx.__all__ if name.islower() and not getattr(nms_onnx, name).__doc__] == []


def test_nodes_are_written_in_one_place():
    texts = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    writers = [path for path, text in texts.items() if re.search(r"make_node\(|sort_nodes\(|\bprune\(", text)]
    assert {path.parts[0] for path in writers} == {"ir"}, writers


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from nms_onnx import Detector", ["onnx", "nms_onnx.emit", "nms_onnx.ir", "typer"]),
        ("import nms_onnx.cli", ["onnx", "onnxruntime", "numpy"]),
        ("from nms_onnx import append, bench, evaluate", ["torch", "cv2"]),
    ],
)
def test_imports_stay_light(statement, unwanted):
    code = f"import sys; {statement}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=PACKAGE.parent).strip() == "[]"


def test_docstring_examples():
    failed, attempted = doctest.testmod(textbook)
    assert attempted > failed == 0


def test_scripts_import_only_what_exists():
    for path in (PACKAGE.parent / "scripts").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("tests")), path
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nms_onnx"):
                exec(ast.unparse(node), {})
