"""Each config is parsed with tritonclient's schema and checked against its model. scripts/checks/triton.py runs it."""

import errno
import json

import numpy as np
import pytest
from google.protobuf import text_format
from onnx import TensorProto, helper

import nms_onnx
from nms_onnx import InputError, write_triton_repository
from nms_onnx.core.errors import with_flags
from tests import builders
from tests.support import cli, runner, saved

HOSTILE = ['say "hi" \\', "two\nlines\r\u2028", '" } } backend: "python" # \x1b[31m <b>猫</b>']


@pytest.fixture
def read_config(require):
    require("tritonclient")
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return lambda folder: text_format.Parse((folder / "config.pbtxt").read_text("ascii"), ModelConfig())


def appended(network=None, **options):
    return nms_onnx.append(builders.yolov8(**{"batch": None} | (network or {})), verify=False, **options).model


def assert_describes_model(config, folder):
    """Run the stored model as Triton would: on inputs made from the config alone, expecting the outputs it lists."""
    from tritonclient.grpc.model_config_pb2 import DataType
    from tritonclient.utils import triton_to_np_dtype

    def dtype(tensor):
        return triton_to_np_dtype(DataType.Name(tensor.data_type).removeprefix("TYPE_"))

    def shape(tensor):
        assert tensor.dims, "Triton refuses empty dims"
        assert config.max_batch_size or not tensor.HasField("reshape"), "and an empty reshape without batching"
        batch = [config.max_batch_size] if config.max_batch_size else []
        return [*batch, *(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)]

    feeds = {each.name: np.ones([64 if n == -1 else n for n in shape(each)], dtype(each)) for each in config.input}
    outputs = runner(folder / "1" / "model.onnx")(**feeds)
    assert list(outputs) == [each.name for each in config.output]
    for each in config.output:
        assert outputs[each.name].dtype == dtype(each)
        assert all(n in (-1, real) for n, real in zip(shape(each), outputs[each.name].shape, strict=True))


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ({}, {}),
        ({"task": "pose"}, {"input": "image"}),
        ({"task": "segment", "size": None}, {"layout": "packed"}),
        ({"task": "segment", "batch": 1}, {"masks": 8, "batch": "free", "input": "image"}),
        ({"input_type": TensorProto.FLOAT16}, {"target": "gpu"}),
    ],
)
def test_a_free_batch_gets_dynamic_batching(tmp_path, read_config, network, options):
    folder = write_triton_repository(appended(network, **options), tmp_path / "new" / "repository").folder
    config = read_config(folder)
    assert (config.name, config.backend, config.max_batch_size) == (folder.name, "onnxruntime", 8)
    assert config.HasField("dynamic_batching")
    (group,) = config.instance_group
    assert group.kind == (group.KIND_AUTO if "target" in options else group.KIND_CPU)
    assert_describes_model(config, folder)


def test_a_standalone_model(tmp_path, read_config):
    folder = write_triton_repository(nms_onnx.build(verify=False).model, tmp_path, max_batch=3).folder
    config = read_config(folder)
    assert (config.max_batch_size, [list(each.dims) for each in config.input]) == (3, [[-1, 4], [-1, -1]])
    assert_describes_model(config, folder)


@pytest.mark.parametrize(("shape", "max_batch"), [(["batch"], 8), ([], 0)])
def test_a_further_input_with_no_axes_of_its_own(tmp_path, read_config, shape, max_batch):
    model = appended()
    model.graph.input.append(helper.make_tensor_value_info('échelle "1"', TensorProto.INT64, shape))
    folder = write_triton_repository(model, tmp_path).folder
    assert read_config(folder).max_batch_size == max_batch
    assert_describes_model(read_config(folder), folder)


@pytest.mark.parametrize(
    ("network", "options", "reason"),
    [
        ({"batch": 1}, {}, "--batch free"),
        ({"batch": 1}, {"target": "npu"}, "--target gpu --batch free"),
        ({}, {"input": "image", "tile": 48}, "one frame at a time"),
        ({}, {"layout": "flat"}, "flat layout"),
        ({}, {"runtime_thresholds": True}, "--runtime-thresholds"),
    ],
)
def test_what_cannot_be_batched_is_served_unbatched_or_refused(tmp_path, read_config, network, options, reason):
    model = appended(network, **options)
    with pytest.raises(InputError, match="cannot batch"):
        write_triton_repository(model, tmp_path, max_batch=4)
    assert not list(tmp_path.iterdir())
    written = write_triton_repository(model, tmp_path)
    config = read_config(written.folder)
    assert reason in with_flags(written.why_unbatched)
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    optional = ["conf_threshold", "iou_threshold"] if "runtime_thresholds" in options else []
    assert [each.name for each in config.input if each.optional] == optional
    assert_describes_model(config, written.folder)


def test_class_names_stay_text(tmp_path, read_config):
    folder = write_triton_repository(appended(names=HOSTILE), tmp_path).folder
    config = read_config(folder)
    assert config.backend == "onnxruntime"
    assert json.loads(config.parameters["class_names"].string_value) == HOSTILE
    lines = (folder / "labels.txt").read_text("utf-8").splitlines()
    assert lines == [HOSTILE[0], "two\\nlines\\r\\u2028", HOSTILE[2].replace("\x1b", "\\x1b")]


def test_the_command_adds_to_a_repository_and_replaces_nothing(tmp_path, capsys):
    model, repository = saved(appended(), tmp_path / "my detector.onnx"), tmp_path / "repository"
    assert "dynamic, up to 8" in cli(capsys, "triton", model, "-o", repository).out
    config = repository / "my_detector" / "config.pbtxt"
    config.write_text("edited")
    again = cli(capsys, "triton", model, "-o", repository)
    assert again.status == 2 and "exists" in again.err
    other = cli(capsys, "triton", model, "-o", repository, "--name", "other", "--max-batch", 0, "--json")
    assert json.loads(other.out)["max_batch"] == 0
    assert config.read_text() == "edited"
    assert sorted(path.name for path in repository.iterdir()) == ["my_detector", "other"]


def test_the_advice_to_free_the_batch_works(tmp_path):
    freed = nms_onnx.append(appended({"batch": 1}), batch="free", verify=False)
    assert write_triton_repository(freed, tmp_path).max_batch == 8


def test_no_file_is_more_readable_than_the_model(tmp_path):
    model = saved(appended(names=["a", "b", "c"]), tmp_path / "private.onnx")
    model.chmod(0o600)
    folder = write_triton_repository(model, tmp_path / "repository").folder
    assert [path.stat().st_mode & 0o777 for path in folder.rglob("*.*")] == [0o600] * 3


def test_bad_input(tmp_path):
    model = appended()
    for options in ({"name": "../up"}, {"name": ".."}, {"name": ""}, {"max_batch": -1}, {"max_batch": 10**6}):
        with pytest.raises(InputError, match="cannot be"):
            write_triton_repository(model, tmp_path / "repository", **options)
    with pytest.raises(InputError, match="Run `nms-onnx append`"):
        write_triton_repository(builders.yolov8(), tmp_path / "repository")
    assert not list(tmp_path.iterdir())
    path = saved(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="cannot write"):
        write_triton_repository(path, path)


def test_a_full_disk_leaves_no_half_written_model(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_triton_repository(appended(), tmp_path)
    assert not list(tmp_path.iterdir())
