"""Stated limits, each well above anything real. Input past one is refused before any large allocation."""

from nms_onnx.base.errors import InputError

MAX_DETECTIONS = 100_000
MAX_CLASSES = 100_000
MAX_BOXES = 5_000_000  # per image; YOLOv5 has 1 million at 4096 px
MAX_SCORES = 2**31 - 1  # batch x boxes x classes
MAX_CANDIDATES = 8192  # the gpu and npu targets hold a square matrix of this side
MAX_ROUNDS = 256
MAX_MASK_SIDE = 512
MAX_TILES = 4096  # in one frame
MAX_BATCH = 1024
MAX_NETWORK_SIDE = 8192
MAX_NETWORK_PIXELS = 2**28  # batch x height x width
MAX_PHOTO_SIDE = 32_768
MAX_PHOTO_PIXELS = 2**28
MAX_TEXT_BYTES = 16 * 2**20  # head files and names files


def enforce(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"{what} is {value:,}, past the limit of {limit:,}. Use less: see docs/limits.md.")
