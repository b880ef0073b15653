"""`--fixed-camera`: the numbers that define it, and the model that runs on one window (docs/fixed-camera.md).

Lengths are in the pixels of the network's input for the whole frame. A window is a rectangle of that input.
"""

from math import lcm

from msgspec.structs import replace

from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings

STATE_INPUT, STATE_OUTPUT = "state", "next_state"

BLOCK = 8  # the side of the squares whose mean colours are compared
BLOCK_SAMPLES = 4  # bilinear samples along each side of a block
CHANGE = 12.0  # levels of 255 by which a block's red, green or blue has to move
MARGIN = 24  # the least that the network is shown around what changed
REACH = 4.1  # how near a box touches a block or a window's edge. It is no round number, so that ties are rare
WHOLE_SHARE = 0.9  # windows that cost more than this share of the frame give way to the whole frame
SURE = 0.5  # a new box that a window cuts is dropped. Above this score, the whole frame is then looked at
WINDOW_COST = 16  # what starting the network once more costs, in cells

# With tiles: the most blocks along a side, which suits 4K, and the rows that the state holds for each of `max_det`.
MOST_TILED_BLOCKS, POOL_ROOM = 480, 2

BLOCKS = "camera/blocks"  # float [3,h,w]: the colours of this frame's blocks
WINDOW = "camera/window"  # inside the loop: int64 [4], the left, top, right and bottom to look at
VIEW = "camera/view"  # inside the loop over tiles: the number of the view that runs


def window_settings(settings: Settings) -> Settings:
    """Those of the model for one window."""
    return replace(settings, fixed_camera=False, layout="tensors")


def tiled_block_sides(settings: Settings, network: NetworkInput) -> tuple[int, int]:
    """The width and height of a block in the frame's pixels, at the scale of a tile."""
    assert settings.tile
    across, down = (max(round(BLOCK * settings.tile[axis] / network.size[axis]), 1) for axis in (0, 1))
    return across, down


def cell_side(network: NetworkInput) -> int:
    """Windows are made of square cells, so that the network's own grid lies as it does on the whole frame."""
    return lcm(32, network.stride or 1)
