"""Check that saved models give the same detections on ARM64, under emulation. It says nothing about speed.

    apt-get install qemu-user-static
    python -m scripts.checks.arm ZOO FOLDER [--cpu cortex-a72] [--only int8]

FOLDER gets Debian's ARM64 Python and ONNX Runtime's wheel on the first run, which needs
a Debian host. Nothing is installed outside it. The exit status is 1 if a model fails or differs.
"""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from scripts.checks.other_python import KINDS, check, make_case_parser

QEMU = "qemu-aarch64-static"
BASE_FEATURES = "fp asimd evtstrm crc32 cpuid"
CPUS = {  # the part number and further features, as Linux lists them
    "cortex-a76": ("0xd0b", "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),  # Raspberry Pi 5
    "cortex-a72": ("0xd08", ""),  # Raspberry Pi 4, whose int8 has no dot product
}


def unpack_debian(root: Path) -> None:
    """With package lists of its own, so that the host's are left alone."""
    state = root / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = ["python3", "libstdc++6"]
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    shutil.rmtree(state)


def install_wheels(root: Path, packages: Path) -> None:
    python = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    platform = ["--platform", "manylinux_2_28_aarch64", "--python-version", python, "--only-binary=:all:"]
    wheels = [f"{name}=={version(name)}" for name in ("onnxruntime", "numpy")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", packages]
    subprocess.run([*pip, *platform, *wheels], check=True)


def describe_cpu(root: Path, cpu: str) -> None:
    """ONNX Runtime picks its kernels from this file, and crashes on the host's."""
    part, features = CPUS[cpu]
    core = f"Features\t: {BASE_FEATURES} {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {part}\n"
    count = len(list(Path("/sys/devices/system/cpu").glob("cpu[0-9]*")))
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {number}\n{core}\n" for number in range(count)))


def main() -> None:
    parser = make_case_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu", choices=CPUS, default="cortex-a76")
    arguments = parser.parse_args()
    if not shutil.which(QEMU):
        sys.exit(f"{QEMU} is not on PATH. Install Debian's qemu-user-static.")
    root = arguments.folder.absolute() / "arm64"
    packages = root / "usr/lib/python3/dist-packages"
    if not (packages / "onnxruntime").exists():
        unpack_debian(root)
        install_wheels(root, packages)
    describe_cpu(root, arguments.cpu)
    passed = check([QEMU, "-cpu", arguments.cpu, "-L", root, root / "usr/bin/python3"], KINDS, arguments)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
