"""Stated limits, each well above anything real. Input past one is refused before any large allocation."""

from nms_onnx.core.errors import InputError

MAX_DETECTIONS = 100_000
MAX_CLASSES = 100_000
MAX_BOXES = 5_000_000  # per image; YOLOv5 has 1 million at 4096 px
MAX_SCORES = 2**31 - 1  # batch x boxes x classes
MAX_CANDIDATES = 8192  # the gpu and npu targets hold a square matrix of this side
MAX_ROUNDS = 256
MAX_MASK_SIDE = 512
MAX_MASK_BYTES = 2**28  # of det_masks, for one image
MAX_GROUPS = 256
MAX_CLASS_SCORES = 2**24  # values of det_class_scores, for one image
MAX_CROP_SIDE = 1024
MAX_CROP_MARGIN = 2  # times the box's side, added on each of its sides
MAX_CROP_BYTES = 2**30  # of det_crops, for one image
MAX_TILE_SIDE = 4096
MAX_TILES = 4096  # in one frame
MAX_POLYGON_POINTS = 256  # of a region; every candidate is tested against every edge
MAX_BATCH = 1024
MAX_NETWORK_SIDE = 8192
MAX_NETWORK_PIXELS = 2**28  # batch x height x width
MAX_OTHER_INPUT_VALUES = 2**28  # of an input beside the image
MAX_THREADS = 1024
MAX_PHOTO_SIDE = 32_768
MAX_PHOTO_PIXELS = 2**28
MAX_TEXT_BYTES = 16 * 2**20  # head files and names files; also data.yaml and each YOLO label file
MAX_LIST_BYTES = 2**28  # a text file that lists photos
MAX_COCO_BYTES = 2**31  # COCO train2017 takes a quarter of this
MAX_LABELS = 20_000  # in one photo; each is compared with every detection


def enforce(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(what + f" is {value:,}, past the limit of {limit:,}. Use less: see docs/limits.md.")
