"""A file with final detections as an ordinary detector, and its comparison with the file as it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nms_onnx.base.errors import VerificationError
from nms_onnx.finished.cut import Cut
from nms_onnx.finished.options import settings_for
from nms_onnx.finished.probing.checking import SameRows, agreement
from nms_onnx.finished.probing.trial import Trial
from nms_onnx.heads.matching import Finding
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import run
from nms_onnx.media.photos import read_photo
from nms_onnx.reference.decode import decode
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.spec.settings import Settings

_MOST_PHOTOS = 4


@dataclass(frozen=True)
class Reopened:
    host: Host  # the network without its selection or, where that must stay, with its rows in one table
    finding: Finding
    notes: list[str]
    _cut: Cut
    _trial: Trial

    @property
    def kept(self) -> KeptSelection | None:
        return self._cut.kept

    def settings_for(self, options: Mapping[str, Any]) -> Settings:
        """The user's `options` over the file's own. Raises InputError for one that this file cannot honour."""
        return settings_for(self._cut, options, self.host.label)

    def check(self, photos: Sequence[Any] = (), steps: Preprocessing | None = None) -> list[str]:
        """Compare with the original's own detections, and say how that went if there is anything to compare."""
        cut = self._cut
        if cut.agreed is None:
            return []
        result = (
            f"with the original's own options, {cut.agreed.same} of its {cut.agreed.total} detections from test scores"
        )
        if photos:
            agreed = self._on_photos(photos[:_MOST_PHOTOS], steps or COMMON_PREPROCESSING)
            if not agreed.holds:
                raise VerificationError(
                    f"verification failed: with the options of {self.host.label} itself, only {agreed.same} of "
                    f"{agreed.total} detections on the photos equal its own. Export it without its TopK or NMS."
                )
            result += f" and {agreed.same} of {agreed.total} from photos"
        return [f"{result} are the same"]

    def _on_photos(self, photos: Sequence[Any], steps: Preprocessing) -> SameRows:
        cut, trial, network, total = self._cut, self._trial, self._trial.network, SameRows()
        assert cut.read is not None
        sessions = [(host, host.session(optimise=False)) for host in (trial.host, self.host)]
        for photo in photos:
            values = trial.values | {network.name: trial.as_batch(preprocess(read_photo(photo), steps, network)[0])}
            theirs, raw = (
                run(host, session, {each.name: values[each.name] for each in session.get_inputs()})
                for host, session in sessions
            )
            ours = decode(cut.head, raw, network.size)
            total = total.plus(agreement(cut.read(theirs).distinct(), ours.boxes, ours.scores, cut.rules))
        return total
