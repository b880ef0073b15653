"""Running the two models that `split` wrote as if they were one."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nms_onnx.core.files import PathLike
from nms_onnx.core.forking import keep_after_fork
from nms_onnx.core.sessions import open_session
from nms_onnx.spec.pairs import NETWORK_FILE, PAIR_KEY, POST_FILE, check_pair


def open_model(model: PathLike | bytes, **options: Any) -> Any:
    """A session on a model, or on a folder from `split`."""
    if isinstance(model, bytes) or not Path(model, POST_FILE).is_file():
        return keep_after_fork(open_session(model, **options))
    return keep_after_fork(PairSession(Path(model), **options))


class PairSession:
    """As much of an ONNX Runtime session as Detector uses. The providers are the network's; post.onnx is on the CPU."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self._network = open_session(folder / NETWORK_FILE, **options)
        self._post = open_session(folder / POST_FILE, threads=1)
        self._between = [output.name for output in self._network.get_outputs()]
        first, second = (each.get_modelmeta().custom_metadata_map for each in (self._network, self._post))
        check_pair(first, second, folder)
        self.get_outputs, self.get_providers = self._post.get_outputs, self._network.get_providers

    def get_inputs(self) -> list[Any]:
        return [*self._network.get_inputs(), *(x for x in self._post.get_inputs() if x.name not in self._between)]

    def get_modelmeta(self) -> Any:
        metadata = self._post.get_modelmeta().custom_metadata_map
        return SimpleNamespace(custom_metadata_map={key: value for key, value in metadata.items() if key != PAIR_KEY})

    def run(self, names: list[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        maps = self._network.run(None, _taken_by(self._network, feeds))
        return self._post.run(names, _taken_by(self._post, feeds) | dict(zip(self._between, maps, strict=True)))


def _taken_by(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    return {value.name: feeds[value.name] for value in inputs if value.name in feeds}
