"""Running Python on Valgrind's virtual CPU, which has AVX2 and no VNNI."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

needs_another_cpu = pytest.mark.skipif(
    not (shutil.which("valgrind") and sys.platform == "linux" and "vnni" in Path("/proc/cpuinfo").read_text()),
    reason="needs Valgrind, and a CPU with VNNI to compare with",
)


def run_without_vnni(script, *arguments, cwd=None):
    """What the script prints."""
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, cwd=cwd, text=True)
