"""Train the demo detector on generated shapes, export it, and measure it on scenes that it never saw.

    pip install torch
    python -m scripts.tools.train_demo models/shapes.onnx
    python -m scripts.tools.train_demo models/shapes.onnx --measure-only

Training is seeded and runs on one thread.
"""

import io
import math
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from nms_onnx import reference
from nms_onnx.cli.demo.scenes import NAMES, SIDE, make_scene
from nms_onnx.core.sessions import open_session
from nms_onnx.spec.settings import Settings
from scripts.benchmarks.harness import make_parser

HELD_OUT_SEEDS = range(500)  # the demo's own scene is one of these
TRAINING_SEEDS = range(1_000_000, 1_010_000)
TRAINING_SIDE = 192  # the network is all convolutions, so small scenes teach it as much for less
BATCH = 16
BINS = 16  # a box's side is a distribution over 0..15 strides from the cell
WIDTH = 32
# Stride: the object sizes that its level answers for. They overlap, so many objects are found on two levels.
LEVELS = {8: (0, 60), 16: (44, 100), 32: (80, math.inf)}


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Network(nn.Module):
    """A plain backbone, a top-down pyramid, and separate box and class branches on each level."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, stride=2), block(8, 16, stride=2))
        widths = [(16, 32), (32, 48), (48, 48)]
        self.stages = nn.ModuleList(nn.Sequential(block(a, b, stride=2), block(b, b)) for a, b in widths)
        self.laterals = nn.ModuleList(block(b, WIDTH, kernel=1) for _, b in widths)
        self.blends = nn.ModuleList(block(WIDTH, WIDTH) for _ in widths[1:])
        self.box_branches = nn.ModuleList(
            nn.Sequential(block(WIDTH, WIDTH), block(WIDTH, WIDTH), nn.Conv2d(WIDTH, 4 * BINS, 1)) for _ in LEVELS
        )
        self.class_branches = nn.ModuleList(
            nn.Sequential(block(WIDTH, WIDTH), nn.Conv2d(WIDTH, len(NAMES), 1)) for _ in LEVELS
        )
        for box_branch, class_branch in zip(self.box_branches, self.class_branches, strict=True):
            box_branch[-1].bias.data = -0.5 * torch.arange(BINS).repeat(4)  # start with small boxes
            class_branch[-1].bias.data.fill_(-4.5)  # and with nearly every cell as background

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the sides [B,4*BINS,N] and of the classes [B,C,N]."""
        features, maps = self.stem(images), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            maps.append(lateral(features))
        for level in (1, 0):
            maps[level] = self.blends[level](maps[level] + functional.interpolate(maps[level + 1], scale_factor=2.0))
        sides, classes = (
            torch.cat([branch(x).reshape(x.shape[0], branch[-1].out_channels, -1) for branch, x in pairs], 2)
            for pairs in (zip(self.box_branches, maps, strict=True), zip(self.class_branches, maps, strict=True))
        )
        return sides, classes


def grid(side: int) -> tuple[Tensor, Tensor]:
    """Every cell's centre [N,2] in its level's strides, and its stride [N]."""
    levels = [torch.cartesian_prod(*[torch.arange(side // stride) + 0.5] * 2).flip(1) for stride in LEVELS]
    strides = [torch.full((len(centres),), float(stride)) for centres, stride in zip(levels, LEVELS, strict=True)]
    return torch.cat(levels), torch.cat(strides)


class Decoded(nn.Module):
    """The network as it is exported: [1,4+C,N], with cx, cy, w, h in pixels and then each class's score."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        centres, strides = grid(SIDE)
        self.centres, self.strides = centres.T[None].contiguous(), strides[None]
        self.bins = torch.arange(float(BINS)).reshape(1, BINS, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        sides, classes = self.network(images)
        chances = sides.reshape(1, 4, BINS, -1).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(chances, self.bins).reshape(1, 4, -1).split(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, classes.sigmoid()], 1)


def assign(boxes: Tensor, classes: Tensor, centres: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's class [N], -1 for background, and distances [N,4] in strides to the sides of its object.

    A cell answers for the nearest object of its level's sizes whose middle it lies in.
    """
    points, sizes = centres * strides[:, None], boxes[:, 2:] - boxes[:, :2]
    offsets = ((points[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2) / sizes).abs().amax(2)  # [N,objects]
    ranges = torch.tensor([LEVELS[int(stride)] for stride in strides.tolist()])
    suits = (sizes.amax(1) >= ranges[:, :1]) & (sizes.amax(1) < ranges[:, 1:])
    offset, nearest = offsets.where(suits, math.inf).min(1)
    distances = torch.cat([points - boxes[nearest, :2], boxes[nearest, 2:] - points], 1) / strides[:, None]
    return classes[nearest].where(offset < 0.3, -1), distances


def loss(side_logits: Tensor, class_logits: Tensor, classes: Tensor, distances: Tensor) -> Tensor:
    """Overlap and bin losses on the assigned cells, and scores that learn the overlap, so the best box ranks first."""
    assigned = classes >= 0
    wanted = distances[assigned].clamp(0, BINS - 1)  # [P,4]
    logits = side_logits.transpose(1, 2)[assigned].reshape(-1, 4, BINS)
    bins = torch.arange(float(BINS))
    found = logits.softmax(2) @ bins
    shares = (1 - (wanted[..., None] - bins).abs()).clamp(min=0)  # split between the two nearest bins
    bin_loss = -(shares * logits.log_softmax(2)).sum(2).mean()

    shared, own, true = ((d[:, :2] + d[:, 2:]).prod(1) for d in (found.minimum(wanted), found, wanted))
    overlap = shared / (own + true - shared)
    scores = torch.zeros(*classes.shape, len(NAMES))
    scores[assigned] = functional.one_hot(classes[assigned], len(NAMES)) * overlap.detach()[:, None]
    score_loss = functional.binary_cross_entropy_with_logits(class_logits.transpose(1, 2), scores, reduction="sum")
    return score_loss / len(wanted) + 3 * (1 - overlap).mean() + 0.5 * bin_loss


def training_set() -> tuple[Tensor, ...]:
    """Images [S,H,W,3] as bytes, and `assign`'s classes and distances for each."""
    cells, rows = grid(TRAINING_SIDE), []
    for seed in TRAINING_SEEDS:
        scene = make_scene(seed, TRAINING_SIDE)
        targets = assign(torch.from_numpy(scene.boxes), torch.from_numpy(scene.classes), *cells)
        rows.append((torch.from_numpy(np.array(scene.image)), *targets))
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def train(steps: int) -> Network:
    torch.manual_seed(0)
    images, classes, distances = training_set()
    network = Network().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=steps, pct_start=0.08)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        chosen = torch.randint(len(images), (BATCH,))
        batch = images[chosen].permute(0, 3, 1, 2) / 255
        with torch.autocast("cpu", torch.bfloat16):
            side_logits, class_logits = network(batch)
        value = loss(side_logits.float(), class_logits.float(), classes[chosen], distances[chosen])
        optimiser.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}/{steps}  loss {value.item():.3f}  {time.perf_counter() - start:.0f} s", flush=True)
    return network


def export(network: Network, path: Path) -> None:
    stream, example = io.BytesIO(), (torch.zeros(1, 3, SIDE, SIDE),)
    names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(Decoded(network).eval(), example, stream, opset_version=17, dynamo=False, **names)
    model = onnx.load_from_string(stream.getvalue())
    onnx.helper.set_model_props(model, {"names": repr(dict(enumerate(NAMES)))})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, path)


def measure(path: Path) -> None:
    """Print precision and recall of the saved file, under the reference NMS at the default thresholds."""
    session, settings = open_session(path, threads=1), Settings()
    hits = {0.5: 0, 0.75: 0}
    objects = raw = detections = 0
    for seed in HELD_OUT_SEEDS:
        scene = make_scene(seed)
        tensor = np.asarray(scene.image, np.float32).transpose(2, 0, 1)[None] / 255
        rows = session.run(None, {"images": tensor})[0][0].T
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        candidates = reference.confidence_filter(boxes, rows[:, 4:], settings)
        kept = reference.select(boxes, candidates, settings)
        for needed in hits:
            unmatched = np.ones(len(scene.boxes), bool)
            for box, kind in zip(boxes[kept.box_index], kept.classes, strict=True):
                overlaps = reference.iou(box, scene.boxes) * (unmatched & (scene.classes == kind))
                unmatched[overlaps.argmax()] &= overlaps.max() < needed
            hits[needed] += int((~unmatched).sum())
        objects, raw, detections = (
            objects + len(scene.boxes),
            raw + len(candidates.scores),
            detections + len(kept.scores),
        )
    print(f"{path}: {path.stat().st_size:,} bytes; {len(HELD_OUT_SEEDS)} held-out scenes with {objects:,} objects")
    print(f"{raw / objects:.1f} raw boxes above confidence {settings.conf} for each object")
    for needed, count in hits.items():
        print(f"at IoU {needed}: precision {count / max(detections, 1):.3f}, recall {count / objects:.3f}")


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--measure-only", action="store_true", help="measure an existing file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not arguments.measure_only:
        export(train(arguments.steps), arguments.model)
    measure(arguments.model)


if __name__ == "__main__":
    main()
