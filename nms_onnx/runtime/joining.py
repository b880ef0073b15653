"""What joining several lists of detections takes: one numbering of their classes, and one list of their masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.runtime.masks import Crop, MaskList

Names = Sequence[str] | None


@dataclass(frozen=True, eq=False)
class JoinedMasks(MaskList):
    """Masks from several lists, each still built only when it is asked for."""

    lists: Sequence[MaskList]
    places: np.ndarray  # [N,2]: which list, and where in it

    @classmethod
    def of(cls, lists: Sequence[MaskList]) -> "JoinedMasks":
        if len(sizes := {masks.size for masks in lists}) > 1:
            raise InputError(f"these masks are from photos of different sizes: {sorted(sizes)}. Join one photo's.")
        places = [(number, index) for number, masks in enumerate(lists) for index in range(len(masks))]
        return cls(lists, np.array(places, int).reshape(-1, 2))

    @property
    def size(self) -> tuple[int, int]:
        return self.lists[0].size

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Crop:
        number, place = self.places[index].tolist()
        return self.lists[number][place]

    def take(self, which: Any) -> "JoinedMasks":
        return JoinedMasks(self.lists, self.places[which])


def common_classes(names: Sequence[Names], classes: Sequence[np.ndarray]) -> tuple[Names, np.ndarray]:
    """One list of names, and all the `classes` numbered by it. The first list's numbers stay, and new names follow."""
    lists = [None if own is None else list(own) for own in names]
    if all(own == lists[0] for own in lists):
        return names[0], np.concatenate(classes)
    merged, renumbered = list(lists[0] or ()), []
    for own, numbers in zip(lists, classes, strict=True):
        if own is None or ((numbers < 0) | (numbers >= len(own))).any():
            raise InputError(
                Message(
                    "some of these detections have no class names, so their classes cannot be matched with the "
                    "others'. Append that model with {--names}, or use dataclasses.replace(found, names=[...])."
                )
            )
        if own != lists[0]:
            merged += sorted(set(own) - set(merged), key=own.index)
            known = {name: number for number, name in enumerate(merged)}
            numbers = np.array([known[name] for name in own], np.int32)[numbers]
        renumbered.append(numbers)
    return tuple(merged), np.concatenate(renumbered)
