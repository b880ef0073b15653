"""Writing a model atomically: one file, or one with a data file beside it when it is over 2 GB."""

import os
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, expect
from nms_onnx.core.files import PathLike, atomic_writer, refuse_overwrite, refuse_replacing
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.ir import topology
from nms_onnx.ir.loading import LoadedModel, byte_range_of, external_tensors
from nms_onnx.ir.topology import metadata_of
from nms_onnx.spec import record
from nms_onnx.spec.record import PAIR_KEY

_ALIGNMENT = 2**16  # lets runtimes map each tensor straight from the file


def check_destination(
    loaded: LoadedModel | None, output: PathLike, other_inputs: Sequence[PathLike], force: bool
) -> None:
    """Refuse an `output` that is an input, or that holds something which nms-onnx did not write, unless `force`."""
    expect("output", output, (str, os.PathLike), "a path")
    expect("force", force, bool, "True or False")
    refuse_address(output)
    path = Path(output)
    is_folder = os.path.isdir(path) or str(output).endswith(("/", os.sep))  # noqa: PTH112  (this one never raises)
    if is_folder or not os.path.isdir(path.resolve().parent):  # noqa: PTH112
        problem = "it is a folder" if is_folder else "its folder does not exist"
        raise InputError(f"cannot write {output}: {problem}. Give a file name in an existing folder.")
    for target in (path, _data_path(path)) if loaded and loaded.data_folder else (path,):
        refuse_overwrite(target, [*(loaded.files if loaded else ()), *other_inputs])
        if not force:
            refuse_replacing(target, lambda: _is_ours(path))


def _is_ours(path: Path) -> bool:
    try:
        metadata = metadata_of(ModelProto.FromString(path.read_bytes())) if path.stat().st_size < 2**31 else {}
    except (OSError, DecodeError) as error:
        raise_if_out_of_memory(error)
        return False
    return record.KEY in metadata or PAIR_KEY in metadata


def save(loaded: LoadedModel, output: PathLike) -> None:
    with atomic_writer(output, loaded.files) as stream:
        if loaded.data_folder is None:
            stream.write(loaded.proto.SerializeToString())
            return
        model, data_path = topology.copy_of(loaded.proto), _data_path(Path(output))
        with atomic_writer(data_path, loaded.files) as data:
            for tensor in external_tensors(model):
                stored = byte_range_of(tensor, loaded.files[0])
                data.write(bytes(-data.tell() % _ALIGNMENT))
                del tensor.external_data[:]
                for key, value in (("location", data_path.name), ("offset", data.tell()), ("length", stored.length)):
                    tensor.external_data.add(key=key, value=str(value))
                data.write(stored.read())
            stream.write(model.SerializeToString())
            stream.flush()  # a full disk must show before the data file is replaced


def _data_path(output: Path) -> Path:
    return output.with_name(output.name + ".data")
