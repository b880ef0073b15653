"""Each method of suppression on the pairs that overlap, so that time follows those and not all pairs.

Boxes are finite and come best first, so a lower index is a better box.
"""

import heapq

import numpy as np

from nms_onnx.runtime.arrays.pairs import Entries, Neighbours, join_pairs

_FEW_PAIRS, _PAIRS_PER_ENTRY = 4096, 4  # up to which measuring them all beats dropping boxes first
_FEW_SCORES = 1024


def best_first(scores: np.ndarray) -> np.ndarray:
    """The order of falling `scores`, of any type and without NaN. Equal ones keep their order."""
    if len(scores) < _FEW_SCORES:
        return len(scores) - 1 - scores[::-1].argsort(kind="stable")[::-1]  # negating would wrap integers
    order = scores.argsort()[::-1]  # NumPy's unstable sorts are several times as quick, so settle ties with a second
    ordered = scores.take(order)
    places = np.cumsum(np.concatenate([[False], ordered[1:] != ordered[:-1]]))
    return np.sort(places * len(scores) + order) % len(scores)


def greedy_owners(neighbours: Neighbours, count: int) -> np.ndarray:
    """For each box, the kept box that dropped it, or itself if it is kept."""
    owners = np.arange(count)
    _settle(neighbours, neighbours.entries, owners)
    return owners


def _settle(neighbours: Neighbours, entries: Entries, owners: np.ndarray) -> None:
    """Greedy NMS among `entries`. In a crowd the best go first, since those that they drop need no more comparing."""
    while entries.cost > _FEW_PAIRS + _PAIRS_PER_ENTRY * len(entries.rows):
        rows = entries.rows[entries.is_first]
        is_best = entries.rows <= np.partition(rows, len(rows) // 4)[len(rows) // 4]
        _settle(neighbours, entries.where(is_best), owners)
        for first, second, _ in neighbours.between(entries, is_best & _is_kept(entries, owners), ~is_best):
            np.minimum.at(owners, second, first)
        entries = entries.where(~is_best & _is_kept(entries, owners))
    first, second, _ = join_pairs(neighbours.within(entries))
    order = first.argsort()
    dropped: dict[int, int] = {}
    for better, worse in zip(first[order].tolist(), second[order].tolist(), strict=True):
        if better not in dropped and worse not in dropped:
            dropped[worse] = better
    owners[list(dropped)] = list(dropped.values())


def _is_kept(entries: Entries, owners: np.ndarray) -> np.ndarray:
    return owners.take(entries.rows) == entries.rows


def cluster_means(values: np.ndarray, scores: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each kept box in turn, the score-weighted mean of `values` [N,...] over itself and those that it dropped."""
    order = owners.argsort(kind="stable")
    starts = np.flatnonzero(owners[order] == order)
    weights = np.expand_dims(scores[order].astype(np.float64), tuple(range(1, values.ndim)))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(values[order] * weights, starts) / np.add.reduceat(weights, starts)
    return means.astype(values.dtype)


def matrix_scores(neighbours: Neighbours, scores: np.ndarray, sigma: float) -> np.ndarray:
    """The pairs are measured twice, so that they need not all be held at once."""
    largest, penalties = np.zeros((2, len(scores)))
    for _, second, overlaps in neighbours.within(neighbours.entries):
        np.maximum.at(largest, second, overlaps.astype(np.float64))
    for first, second, overlaps in neighbours.within(neighbours.entries):
        np.maximum.at(penalties, second, overlaps.astype(np.float64) ** 2 - largest[first] ** 2)
    return scores * np.exp(-penalties / sigma).astype(scores.dtype)


def soft_scores(neighbours: Neighbours, scores: np.ndarray, floor: float, sigma: float) -> np.ndarray:
    """Each box's score when its turn comes, or when it falls to `floor`."""
    first, second, overlaps = join_pairs(neighbours.within(neighbours.entries))
    ours, theirs = np.concatenate([first, second]), np.concatenate([second, first])
    order = ours.argsort()
    theirs, decays = theirs[order], np.tile(np.exp(-(overlaps**2) / sigma).astype(scores.dtype), 2)[order]
    counts = np.bincount(ours, minlength=len(scores))
    starts = [0, *np.cumsum(counts).tolist()]
    final, current = scores.copy(), scores.copy()
    crowded = np.flatnonzero(counts)
    waiting = list(zip((-scores[crowded]).tolist(), crowded.tolist(), strict=True))  # sorted, and so a heap
    while waiting:
        listed, box = heapq.heappop(waiting)
        score = current.item(box)
        if floor < score < -listed:  # it has decayed since it was listed
            heapq.heappush(waiting, (-score, box))
            continue
        final[box] = score
        if score > floor:
            own = slice(starts[box], starts[box + 1])
            current[theirs[own]] *= decays[own]
    return final


def soft_scores_in_crowd(neighbours: Neighbours, scores: np.ndarray, floor: float, sigma: float) -> np.ndarray:
    """As `soft_scores`, but 0 for those that fall. It holds no pairs, and measures only around the boxes that last."""
    final, current = np.zeros_like(scores), scores.copy()
    while True:
        box = int(current.argmax())
        if current[box] <= floor:
            return final
        final[box], current[box] = current[box], 0
        near, overlaps = neighbours.around(box, current > floor)
        current[near] *= np.exp(-(overlaps**2) / sigma).astype(scores.dtype)
