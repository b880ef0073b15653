"""The folder that `split` writes: a network, and a second model that turns its outputs into detections."""

from collections.abc import Mapping

from nms_onnx.core.errors import InputError

NETWORK_FILE, POST_FILE = "network.onnx", "post.onnx"
PAIR_KEY = "nms_onnx_pair"  # in both files' metadata, with the same value


def check_pair(network: Mapping[str, str], post: Mapping[str, str], folder: object) -> None:
    """Given each file's metadata."""
    if PAIR_KEY not in post or network.get(PAIR_KEY) != post[PAIR_KEY]:
        raise InputError(
            f"{NETWORK_FILE} and {POST_FILE} in {folder} do not belong together. Run `nms-onnx split` again."
        )


def refuse_half(metadata: Mapping[str, str], label: object) -> None:
    if PAIR_KEY in metadata:
        raise InputError(f"{label} is one half of what `nms-onnx split` wrote. Give the folder that holds both.")
