"""`inspect --write-names`: a labels file for runtimes that do not show a model's metadata (docs/consumers.md)."""

from nms_onnx.core.files import PathLike, write_new_text
from nms_onnx.ir.loading import Model, load_written
from nms_onnx.spec.names_files import format_names


def write_names(model: Model, output: PathLike) -> str:
    """Write the names of the classes that `model` returns to the new file `output`, one on each line.

    `model` must come from nms-onnx. Returns a sentence that says what was written.
    """
    _, record = load_written(model)
    write_new_text(output, format_names(record))
    if record.names:
        return f"Wrote {output}, with one class name on each line. The first line is class 0."
    return f"Wrote {output}. The model has no class names, so each line holds a class number for you to replace."
