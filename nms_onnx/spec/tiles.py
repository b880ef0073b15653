"""`--tile`: the numbers that define tiling, and the model that runs on one tile (docs/image-input.md)."""

from msgspec.structs import replace

from nms_onnx.spec.frames import REGION_INPUT
from nms_onnx.spec.methods import GREEDY, NONE
from nms_onnx.spec.record import IMAGE_INPUT, OUTPUT_NAMES, NetworkInput
from nms_onnx.spec.settings import Settings

# The factor on the score of a box that a tile's edge cuts: from this, up by the bonus if no other tile shows any of it.
CUT_PENALTY, CUT_BONUS = 0.5, 0.2
SAME_OBJECT = 0.4  # the IoU above which boxes from two views are one object, within the area that both views show
MOSTLY_SHOWN = 0.7  # a view that shows less of a box's area sees only a piece of that object
SURER = 1.5  # how many times the score a view needs to overrule the class that another gave to a whole object
INSET = 0.2  # of a rotated box's shorter side: its border, in which it may overlap a neighbour

# The scores [n,1] of all the views' boxes after each of the two steps that precede NMS, which verification reads.
SEAM_SCORES, VIEW_SCORES = "tiles/seam_scores", "tiles/view_scores"

# Inside the loop, the input and outputs of the model for one tile have these names.
IN_LOOP = {name: f"tile/{name}" for name in (IMAGE_INPUT, *OUTPUT_NAMES)}


# A plain frame is cut up for that model. Any other is handed over whole, with each view as its region, and with this
# input: a (width, height) to which the frame counts as cut when its scale is chosen. For a tile, that is its size.
VIEW_REGION, VIEW_LIMIT = "tile/region", "tile/limit"


def tile_settings(settings: Settings) -> Settings:
    """Those of the model for one tile. A method that changes scores or boxes is applied only once, in merging."""
    method = settings.method if settings.method == GREEDY.name else NONE.name
    region = None if settings.takes_plain_frames else "free"
    return replace(settings, tile=None, fixed_camera=False, frame=None, layout="tensors", method=method, region=region)


def names_in_loop(settings: Settings) -> dict[str, str]:
    """The inputs and outputs of the model for one tile that have other names inside the loop."""
    return IN_LOOP if settings.takes_plain_frames else IN_LOOP | {IMAGE_INPUT: IMAGE_INPUT, REGION_INPUT: VIEW_REGION}


def tile_steps(settings: Settings) -> tuple[int, int]:
    """The longest step from one tile to the next, across and down."""
    assert settings.tile
    across, down = (max(side - round(side * settings.tile_overlap), 1) for side in settings.tile)
    return across, down


def edge_reach(settings: Settings, network: NetworkInput) -> float:
    """How near a tile's edge a box counts as cut, in frame pixels: two of the network's own."""
    assert settings.tile
    return 2 * max(settings.tile[0] / network.size[0], settings.tile[1] / network.size[1])
