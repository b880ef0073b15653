"""Every script starts, and the harness that they share measures what it says."""

import os
import runpy
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from scripts.benchmarks.harness import ROOT, make_parser, run_python

PROGRAMS = [path for path in sorted(ROOT.glob("scripts/*/*.py")) if '"__main__"' in path.read_text(encoding="utf-8")]
PEERS = ("cv2", "torch", "torch.nn", "torchvision.models", "tritonclient.grpc", "tritonclient.utils", "ultralytics")


@pytest.mark.parametrize("name", [f"scripts.{path.parent.name}.{path.stem}" for path in PROGRAMS])
def test_a_script_starts(name, monkeypatch, capsys):
    """Peers that are not installed are stood in for, since `--help` only imports them."""
    for peer in [peer for peer in PEERS if not find_spec(peer.partition(".")[0])]:
        for module in (peer, peer.partition(".")[0]):
            monkeypatch.setitem(sys.modules, module, mock.MagicMock())
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="0"):
        runpy.run_module(name, run_name="__main__")
    assert f"python -m {name}" in capsys.readouterr().out


def test_parts_default_to_all_and_unknown_ones_are_refused():
    parser = make_parser("", ["speed", "memory"])
    assert parser.parse_args(["zoo"]).parts == ["speed", "memory"]
    with pytest.raises(SystemExit):
        parser.parse_args(["zoo", "sped"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a process's peak memory")
def test_peak_memory_is_in_millions_of_bytes():
    idle, busy = (run_python("import sys; print(len(b'x' * int(sys.argv[1])))", size) for size in (1, 200_000_000))
    assert busy.output == "200000000\n"
    assert busy.peak_megabytes - idle.peak_megabytes == pytest.approx(200, abs=3)
