"""Seeded inputs for when there are no photos."""

import numpy as np
from PIL import Image, ImageDraw


def generated_photos(count: int, size: tuple[int, int], seed: int = 0) -> list[np.ndarray]:
    """RGB uint8 pictures of `size` (width, height): overlapping shapes on a soft background, with a little noise."""
    photos = []
    for number in range(count):
        random = np.random.default_rng([seed, number])
        image = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        draw = ImageDraw.Draw(image)
        for shape in (draw.ellipse, draw.rectangle) * 8:
            corner, extent = random.uniform(-0.1, 0.9, 2) * size, random.uniform(0.04, 0.35, 2) * size
            shape([*corner, *(corner + extent)], fill=tuple(random.integers(0, 256, 3).tolist()))
        noise = random.integers(0, 16, (size[1], size[0], 3), np.uint8)
        photos.append(np.minimum(np.asarray(image), 240) + noise)
    return photos


def generated_boxes(batch: int, count: int, classes: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Inputs for a standalone model: clustered boxes, with tied scores, NaN, and flipped and empty boxes among them."""
    random = np.random.default_rng(seed)
    centres = _cluster_centres(random, batch, count) + random.integers(-12, 13, (batch, count, 2))
    halves = random.integers(-2, 8, (batch, count, 2)) * 8
    boxes = np.concatenate([centres - halves, centres + halves], axis=2).astype(np.float32)
    scores = (random.integers(0, 65, (batch, count, classes)) / 64).astype(np.float32)
    scores *= random.random(scores.shape, np.float32) < min(0.3, 1.5 / classes)
    boxes[random.random(boxes.shape) < 0.002] = np.nan
    scores[random.random(scores.shape, np.float32) < 0.002] = np.nan
    return {"boxes": boxes, "scores": scores}


def generated_candidates(
    like: dict[str, np.ndarray], batch: int, class_count: int, count: int
) -> dict[str, np.ndarray]:
    """Values for the candidate tensors `like`, by role: up to `count` in each image, scored high, most in one class."""
    random = np.random.default_rng(0)
    per_image = (like["mask"].size if "mask" in like else len(like["scores"])) // batch
    count = min(count, per_image)
    rows = count if "mask" in like else per_image
    made = {role: np.zeros((batch, rows, *like[role].shape[1:]), like[role].dtype) for role in like.keys() - {"mask"}}
    for values in made.values():
        values[:, :count] = random.random(values[:, :count].shape)
    # Ordinary boxes in clusters: runtimes differ over empty ones, and over overlaps exactly at the threshold.
    centres = _cluster_centres(random, batch, count) + random.uniform(0, 30, (batch, count, 2))
    sizes, rotated = random.uniform(30, 70, (batch, count, 2)), made["boxes"].shape[2] == 5
    made["boxes"][:, :count, :4] = np.dstack(
        [centres, sizes] if rotated else [centres - sizes / 2, centres + sizes / 2]
    )
    classes = random.integers(0, class_count, (batch, count, 1)) * (random.random((batch, count, 1)) < 0.2)
    if "classes" in made:
        made["classes"][:, :count] = classes
    else:
        made["scores"][:, :count] *= np.arange(made["scores"].shape[2]) == classes
    tensors = {role: values.reshape(-1, *values.shape[2:]) for role, values in made.items()}
    mask = np.tile(np.arange(per_image) < count, (batch, 1)).astype(np.float32)
    return tensors | ({"mask": mask} if "mask" in like else {})


def _cluster_centres(random: np.random.Generator, batch: int, count: int) -> np.ndarray:
    """[batch,count,2]: points of a coarse grid, each shared by about three boxes."""
    return random.integers(0, int((count / 3) ** 0.5) + 1, (batch, count, 2)) * 100
