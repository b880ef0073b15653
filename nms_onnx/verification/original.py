"""The user's own file, and comparing its detections with those of the network that we made of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import describe_input, other_feeds
from nms_onnx.ir.loading import InputValue, LoadedModel, as_number
from nms_onnx.ir.operators import COMPARISONS, NMS, RESHAPERS
from nms_onnx.ir.running import Feeds, Runner
from nms_onnx.reference.decode import Decoded, decode
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Head

RowReader = Callable[[Feeds, Head, tuple[int, int]], Detections]  # given the outputs, and the input's (width, height)

COMPARED_ROWS = 100
# This comparison looks for a misreading, and not for rounding, which the others bound more tightly.
_SAME_BOX = nearness(absolute=0.5, relative=5e-3)
_SCORE_SHARE, _LEAST_SCORE_GAP = 0.02, 1e-5
_FIRST_IR_WITH_CONSTANTS = 4  # before it, every weight had to be an input too
_NO_CAP = 2**31 - 1


def read_dense(outputs: Feeds, head: Head, size: tuple[int, int]) -> Detections:
    """The best rows of a file that returns every box, each with its best class."""
    own = tuple(output for output in head.outputs if output.fields != ("masks",))  # we may have added that one
    return best_rows(decode(replace(head, outputs=own), outputs, size))


def best_first(rows: Detections) -> Detections:
    """Each row once, since a batch may hold the same picture several times."""
    return rows[np.unique(np.column_stack([-rows.scores, rows.boxes, rows.classes]), return_index=True, axis=0)[1]]


def best_rows(decoded: Decoded) -> Detections:
    scores = np.nan_to_num(decoded.scores) * np.isfinite(decoded.boxes).all(axis=1, keepdims=True)
    best = np.argsort(-scores.max(axis=1), kind="stable")[:COMPARED_ROWS]
    found = Detections(decoded.boxes[best], scores[best].max(axis=1), scores[best].argmax(axis=1))
    return found[found.scores > 0]


@dataclass(frozen=True)
class Original:
    """The file that the user gave, untouched, and how to read detections from what it returns."""

    model: LoadedModel
    renamed: Mapping[str, str] = field(default_factory=dict)  # the inputs and outputs that we know by other names
    read: RowReader = read_dense
    unreadable: str | None = None  # why it cannot be run or read, if so
    removed_inputs: Mapping[str, InputValue] = field(default_factory=dict)
    conf: float | None = None  # the score threshold inside it
    score_step: float = 0  # to which it rounds the scores that it returns
    caps_each_class: bool = False
    gives_max_det: bool = False  # it returns final rows, and the user has asked for no other number of them

    def detect(self, image: np.ndarray, head: Head, conf: float) -> Detections:
        """Its rows for `image`, a network input that holds one picture, best first.

        Raises RunError if it does not run.
        Only its thresholds are changed, so that nothing is suppressed and every score above `conf` counts.
        """
        editor, network = Editor(self.model.proto), describe_input(self.model.proto)
        relax_selection(editor, self.model, self.conf, conf, self.caps_each_class)
        editor.ir_version = max(editor.ir_version, _FIRST_IR_WITH_CONSTANTS)
        editor.rename(self.renamed)
        model, lengths = editor.finish(), dict(zip(network.axes, image.shape, strict=True))
        batch, size = lengths.get("n", 1), (lengths["w"], lengths["h"])
        feeds = other_feeds(model, batch) | {name: value(batch, size) for name, value in self.removed_inputs.items()}
        feeds[self.renamed.get(network.name, network.name)] = image
        return best_first(self.read(Runner(self.model.with_proto(model), optimise=True)(feeds), head, size))


def relax_selection(
    editor: Editor, model: LoadedModel, own_conf: float | None, conf: float, lifts_cap: bool = False
) -> None:
    """Make each NMS of `model` suppress nothing, and put `conf` in the place of its score threshold `own_conf`.

    `editor` holds `model`, or a model that was made from it. `lifts_cap` also removes the NMS operator's own cap.
    """
    own = topology.producers(topology.all_nodes(model.proto))
    for node in (node for node in editor.all_nodes() if node.output[0] in own):
        if node.op_type == NMS:
            for index, value in {**({2: _NO_CAP} if lifts_cap else {}), 3: 1.0, 4: conf}.items():
                editor.set_input(node, index, [value])
        elif node.op_type in COMPARISONS and own_conf is not None:
            for index, name in enumerate(node.input):
                stored = model.stored(name, (*RESHAPERS, "Cast"))
                if stored is not None and as_number(stored) == own_conf:
                    editor.set_input(node, index, np.full_like(stored, conf))


def compare_rows(theirs: Detections, ours: Decoded, score_step: float = 0) -> int:
    """Raise VerificationError unless the file's best rows are among `ours`, each with its box, class and score.

    Returns the number of rows that were compared.
    """
    theirs = theirs[:COMPARED_ROWS]
    gaps = _SCORE_SHARE * theirs.scores + _LEAST_SCORE_GAP + score_step
    boxes, classes = np.nonzero(ours.scores >= (theirs.scores - gaps).min(initial=np.inf))
    pairs = Detections(ours.boxes[boxes], ours.scores[boxes, classes], classes)
    for row in np.flatnonzero(match_detections(theirs, pairs, _SAME_BOX, gaps) < 0)[:1]:
        box = ", ".join(f"{value:.5g}" for value in theirs.boxes[row])
        raise VerificationError(
            f"the original finds class {theirs.classes[row]} at ({box}) with a score of {theirs.scores[row]:.4g}, "
            "and the new network does not."
        )
    return len(theirs)
