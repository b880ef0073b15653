"""Adding a written model to a model repository of Triton Inference Server (docs/consumers.md)."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nms_onnx.core import limits
from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, atomic_writer
from nms_onnx.core.text import escape_controls
from nms_onnx.ir.loading import LoadedModel, Model, load
from nms_onnx.ir.saving import save
from nms_onnx.ir.topology import metadata_of
from nms_onnx.pipeline.triton_config import config_text, why_unbatched, without_scalar_inputs
from nms_onnx.spec.record import read_record

_DEFAULT_BATCH = 8
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")  # it is both a folder and part of a URL


@dataclass(frozen=True)
class TritonModel:
    name: str
    folder: Path
    max_batch: int  # 0: Triton passes each request on as it is
    why_unbatched: str | None


def write_triton_repository(
    model: Model, repository: PathLike, *, name: str | None = None, max_batch: int | None = None
) -> TritonModel:
    """Write the new folder `repository`/`name`, with the model, its config.pbtxt and its labels.

    Triton joins requests into batches of up to `max_batch`: by default 8 where the model allows it, else 0 for none.
    """
    refuse_address(repository)
    loaded = load(model)
    record = read_record(metadata_of(loaded.proto), loaded.label)
    name = _name_for(loaded) if name is None else name
    if not _NAME.fullmatch(name):
        raise InputError(
            Message("{--name} cannot be {!r}: expected letters, digits, '_', '.' and '-', such as detector.", name)
        )
    obstacle = why_unbatched(loaded.proto, record)
    if max_batch is None:
        max_batch = 0 if obstacle else _DEFAULT_BATCH
    if type(max_batch) is not int or not 0 <= max_batch <= limits.MAX_BATCH:
        raise InputError(
            Message("{--max-batch} cannot be {!r}: expected 0 to the limit of {:,}.", max_batch, limits.MAX_BATCH)
        )
    if max_batch and obstacle:
        raise InputError(Message("Triton cannot batch {}: {} Or leave out {--max-batch}.", loaded.label, obstacle))
    loaded = loaded.with_proto(without_scalar_inputs(loaded.proto))
    texts = {"config.pbtxt": config_text(loaded.proto, record, name, max_batch)}
    if record.names:
        texts["labels.txt"] = "".join(f"{escape_controls(each)}\n" for each in record.names)
    folder = Path(repository, name)
    _write_folder(folder, loaded, texts)
    return TritonModel(name, folder, max_batch, obstacle)


def _name_for(loaded: LoadedModel) -> str:
    stem = loaded.files[0].stem if loaded.files else ""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).lstrip("_.-")[:128] or "detector"


def _write_folder(folder: Path, loaded: LoadedModel, texts: dict[str, str]) -> None:
    """The folder appears whole or not at all, since a running server may be watching the repository."""
    try:
        if folder.exists() or folder.is_symlink():
            raise InputError(
                Message("{} exists, and may hold your edits. Remove it, or choose another {--name}.", folder)
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", folder.parent) as scratch:
            draft = Path(scratch, folder.name)  # `scratch` itself is private, and the server may be another user
            (draft / "1").mkdir(parents=True)
            save(loaded, draft / "1" / "model.onnx")
            for file, text in texts.items():
                with atomic_writer(draft / file, loaded.files) as stream:  # class names are as private as the model
                    stream.write(text.encode())
            draft.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Give a writable folder with room.") from error
