"""Seeded test pictures, for when there are no photos."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_GREY = 114


def generate_pictures(count: int, size: tuple[int, int], seed: int = 0, like_photos: bool = False) -> list[np.ndarray]:
    """RGB uint8 pictures [H,W,3] of `size` (width, height), with coloured discs on grey.

    By default there are a few dozen, away from the edges. Unlike noise, they look a little like objects to any
    detector. With `like_photos`, thousands of all sizes cover the picture. That is the "dead leaves" model, which has
    a photo's contrast, colours and edges.
    """
    pictures = []
    for number in range(count):
        random, picture = np.random.default_rng([seed, number]), Image.new("RGB", size, (_GREY,) * 3)
        if like_photos:
            radii = np.sort(random.uniform(1, 400, (2000, 1)), axis=0) ** -0.5 / 4  # the largest first
            centres = random.uniform(0, 1, (len(radii), 2))
            colours = _GREY + random.normal(0, 62, (len(radii), 1)) + random.normal(0, 20, (len(radii), 3))
        else:
            radii = random.uniform(0.01, 0.08, (48, 2))
            centres, colours = random.uniform(0.15, 0.85, (len(radii), 2)), random.uniform(0, 256, (len(radii), 3))
        boxes = np.hstack([centres * size - radii * min(size), centres * size + radii * min(size)])
        for box, colour in zip(boxes.tolist(), colours.clip(0, 255).astype(int).tolist(), strict=True):
            ImageDraw.Draw(picture).ellipse(box, tuple(colour))
        pictures.append(np.array(picture.filter(ImageFilter.GaussianBlur(0.8)) if like_photos else picture))
    return pictures
