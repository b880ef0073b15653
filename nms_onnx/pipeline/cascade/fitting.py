"""Fitting a probe to each map of a score branch by ridge regression, and choosing the one that saves most time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.emit.pushdown.cascade import Branch
from nms_onnx.emit.pushdown.costs import USUAL_THRESHOLD, get_costs, widen_share
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.running import Runner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import decode
from nms_onnx.spec.cascade import Probe
from nms_onnx.spec.head import Head
from nms_onnx.verification.detector import size_of

_RIDGE = 0.2  # of a channel's mean variance. Less fits the photos' own classes better, and other classes worse.
_LEAST_SCORE = 5e-5  # how empty an empty cell is does not matter
_THRESHOLDS = np.array([USUAL_THRESHOLD, 0.01])  # at which the estimate is calibrated
_MISSED = 0.015  # of the cells within the margin below a threshold, the share that need not pass it
# At least this share of a level's cells pass the usual threshold, for each pixel of its stride. Coarse levels have few
# cells for their objects, and photos that show nothing of that size must not make them blind to it.
_LEAST_SHARE = 0.01
_MOST_SHARE = 0.3  # a probe that passes more risks too much for what it saves


class Fit(NamedTuple):
    """A regression of the best score's logit on one map, and both values for every cell of the photos."""

    weights: np.ndarray  # [C + 1], with the bias last
    fitted: np.ndarray
    logits: np.ndarray


class Choice(NamedTuple):
    probe: Probe
    share: float  # of the cells that pass the usual threshold
    saving: float  # microseconds


def fit_maps(
    network: TracedModel, head: Head, branches: Sequence[Branch], images: Callable[[], Iterable[np.ndarray]]
) -> dict[str, Fit]:
    """For each of the branches' inputs. `images` gives the network's inputs, twice, so that no map need be kept."""
    editor = Editor(network.proto)
    editor.expose(name for branch in branches for name in branch.inputs)
    run = Runner(network.with_proto(editor.finish()), optimise=True)
    others = other_feeds(network.proto, network.input.batch or 1)

    def maps() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each map of each image as [C,cells], with the logit of each cell's best score."""
        for image in images():
            outputs = run({network.input.name: image, **others})
            scores = np.nan_to_num(decode(head, outputs, size_of(image, network.input)).scores.max(axis=1))
            for branch in branches:
                anchors, cells = branch.level.anchors, outputs[branch.inputs[0]][0, 0].size
                own, scores = np.split(scores, [anchors * cells])
                own = own.reshape(anchors, cells) if branch.level.anchors_first else own.reshape(cells, anchors).T
                best = own.max(axis=0).clip(_LEAST_SCORE, 1 - _LEAST_SCORE)
                yield from ((name, outputs[name][0].reshape(-1, cells), _logit(best)) for name in branch.inputs)

    moments: dict[str, np.ndarray] = {}
    for name, features, logits in maps():
        table = np.vstack([features, np.ones(len(logits)), logits])
        moments[name] = moments.get(name, 0) + table @ table.T
    weights = {name: _solve(sums) for name, sums in moments.items()}
    values: dict[str, list[np.ndarray]] = {name: [] for name in moments}
    for name, features, logits in maps():
        values[name].append(np.stack([weights[name][:-1] @ features + weights[name][-1], logits]))
    return {name: Fit(weights[name], *np.hstack(values[name])) for name in moments}


def _logit(scores: Any) -> Any:
    return np.log(scores / (1 - scores))


def _solve(moments: np.ndarray) -> np.ndarray:
    """Weights and a bias, from the sums of products of the channels, a one and the logit."""
    means = moments[-2] / moments[-2, -2]
    covariance = moments / moments[-2, -2] - np.outer(means, means)
    among, with_logit = covariance[:-2, :-2], covariance[:-2, -1]
    ridge = _RIDGE * among.diagonal().mean() + 1e-12
    weights = np.linalg.solve(among + ridge * np.eye(len(among)), with_logit)
    return np.append(weights, means[-1] - means[:-2] @ weights)


def choose_probe(network: TracedModel, branch: Branch, fits: dict[str, Fit], margin: float) -> Choice:
    """The best for one level. Where none saves time, that is one which passes every cell."""
    costs, last = get_costs(), branch.inputs[0]
    _, channels, height, width = network.shape(last)
    cells = height * width * prod(network.input.size) / prod(network.runs[0].size)
    least_share = min(_LEAST_SHARE * network.runs[0].size[0] / width, 1)
    choices = [Choice(Probe(last, (0.0,) * channels, 1e3), 1.0, 0.0)]
    for depth, name in enumerate(branch.inputs):
        probe, share = _calibrate(name, fits[name], margin, least_share)
        saving, wider = -cells * len(probe.weights) * costs.value, share
        for step in branch.convolutions[: depth + 1]:
            assert step.kernel
            saving += costs.saving(step.kernel, cells, wider, step.kernel.outputs)
            wider = widen_share(wider, step.kernel)
        if share <= _MOST_SHARE:
            choices.append(Choice(probe, share, saving))
    return max(choices, key=lambda choice: choice.saving)


def _calibrate(name: str, fit: Fit, margin: float, least_share: float) -> tuple[Probe, float]:
    """Scale a fit so that a threshold passes nearly all cells whose logit is within `margin` of it, or above.

    A few photos hold too few objects to show the weakest of them, but many cells that score far less, of all classes.
    """

    def cut(logit: float) -> float:
        near = fit.fitted[fit.logits > logit - margin]
        return float(np.quantile(near if len(near) else fit.fitted, _MISSED))

    usual_logit, low_logit = _logit(_THRESHOLDS)
    usual = min(cut(usual_logit), float(np.quantile(fit.fitted, 1 - least_share)))
    low = min(cut(low_logit), usual - fit.fitted.std() / 2 - 1e-3)
    slope = (usual_logit - low_logit) / (usual - low)
    weights = (fit.weights * slope).astype(np.float32).tolist()
    probe = Probe(name, tuple(weights[:-1]), float(np.float32(weights[-1] + usual_logit - usual * slope)))
    return probe, float((fit.fitted >= usual).mean())
