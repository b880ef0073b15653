"""Seeded inputs for when there are no photos."""

import math
import mmap

import numpy as np

_MOST_SCORES = 2**23  # that are made up for one run of a standalone model, however large its input


def generated_boxes(
    batch: int, count: int, classes: int, seed: int = 0, scored: int | None = None, crowd: int = 900
) -> dict[str, np.ndarray]:
    """Inputs for a standalone model: clustered boxes, with tied scores, NaN, and flipped and empty boxes among them.

    Only `scored` boxes of each image have scores, spread from its first to its last. There are only as many clusters
    as `crowd` boxes would fill, so that even the best few of millions overlap.
    """
    random = np.random.default_rng(seed)
    scored = min(count, scored or max(_MOST_SCORES // (batch * classes), 200))
    clusters = _cluster_centres(random, batch, scored, min(scored, crowd))
    centres, halves = clusters + random.integers(-12, 13, clusters.shape), random.integers(-2, 8, clusters.shape) * 8
    some_boxes = np.concatenate([centres - halves, centres + halves], axis=2).astype(np.float32)
    some_boxes[random.random(some_boxes.shape, np.float32) < 0.002] = np.nan
    some_scores = random.integers(0, 65, (batch, scored, classes), np.uint8) / np.float32(64)
    is_its_clusters = np.arange(classes) == clusters.sum(axis=2, keepdims=True) // 100 % classes
    chance = np.where(is_its_clusters, np.float32(0.6), np.float32(min(0.3, 1 / classes)))
    some_scores *= random.random(some_scores.shape, np.float32) < chance
    some_scores[random.random(some_scores.shape, np.float32) < 0.002] = np.nan

    places = np.linspace(0, count - 1, scored).round().astype(int)
    boxes, scores = np.zeros((batch, count, 4), np.float32), _untouched_zeros(batch, count, classes)
    boxes[:, places], scores[:, places] = some_boxes, some_scores
    return {"boxes": boxes, "scores": scores}


def _untouched_zeros(*shape: int) -> np.ndarray:
    """float32 that takes memory only where it is written. NumPy's own would take it in pages of 2 MB."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, 4 * count + 1, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, np.float32, count).reshape(shape)


def generated_candidates(
    like: dict[str, np.ndarray], batch: int, thresholds: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    """Values for the candidate tensors `like`, by role: up to `count` in each image, scored high, most in one class.

    `thresholds` has each class's.
    """
    random, gated, total = np.random.default_rng(0), "mask" in like, len(like["boxes"])
    per_image = (like["mask"].size if gated else total) // batch
    count = min(count, per_image)
    rows = count if gated else per_image
    made = {
        role: np.zeros((batch, rows, like[role].size // total), like[role].dtype) for role in like.keys() - {"mask"}
    }
    for role in sorted(made):
        made[role][:, :count] = random.random(made[role][:, :count].shape)
    # Ordinary boxes in clusters: runtimes differ over empty ones, and over overlaps exactly at the threshold.
    centres = _cluster_centres(random, batch, count, count) + random.uniform(0, 30, (batch, count, 2))
    sizes, rotated = random.uniform(30, 70, (batch, count, 2)), made["boxes"].shape[2] == 5
    made["boxes"][:, :count, :4] = np.dstack(
        [centres, sizes] if rotated else [centres - sizes / 2, centres + sizes / 2]
    )
    allowed = np.flatnonzero(np.isfinite(thresholds))
    classes = allowed[random.integers(0, len(allowed), (batch, count, 1)) * (random.random((batch, count, 1)) < 0.2)]
    floors = thresholds[classes]
    scores = floors + made["scores"][:, :count] * (1 - floors)
    is_candidate = scores > floors
    if "classes" in made:
        made["classes"][:, :count] = classes
    else:
        is_candidate &= np.arange(scores.shape[2]) == classes
    made["scores"][:, :count] = np.where(is_candidate, scores, like["scores"].min(initial=0))
    tensors = {role: values.reshape(-1, *like[role].shape[1:]) for role, values in made.items()}
    if gated:
        tensors["mask"] = np.tile(np.arange(per_image) < count, (batch, 1)).astype(np.float32)
    return tensors


def _cluster_centres(random: np.random.Generator, batch: int, count: int, crowd: int) -> np.ndarray:
    """[batch,count,2]: points of a coarse grid, which has one for every three of `crowd` boxes."""
    return random.integers(0, int((crowd / 3) ** 0.5) + 1, (batch, count, 2)) * 100
