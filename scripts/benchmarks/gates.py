"""How often `bench --max-slowdown 1.1` fails a file against itself, and a slower one (docs/gates.md).

python -m scripts.benchmarks.gates ZOO [--trials 20] [--threads 1]

Run it while other programs keep the machine busy.
"""

import os

import numpy as np

from nms_onnx import LimitExceeded, append, bench
from scripts.benchmarks.harness import YOLO11N, make_parser, print_header, print_row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    old, larger = (append(arguments.zoo / YOLO11N, size=size, verify=False) for size in (320, 352))
    print_header("New file", "Failed", "Least slowdown", "Median", "Most", "Most rounds", "Load")
    for name, new in (("the same", old), ("352x352 against 320x320", larger)):
        speeds = []
        for _ in range(arguments.trials):
            try:
                both = bench([old, new], arguments.zoo / "coco/images", threads=arguments.threads, max_slowdown=1.1)
            except LimitExceeded as error:
                both = error.report
            speeds.append(both[1])
        failed = f"{sum(bool(each.regressions) for each in speeds)} of {len(speeds)}"
        slowdowns = (f"{x:.3f}" for x in np.percentile([1 / each.ratio for each in speeds], [0, 50, 100]))
        print_row(name, failed, *slowdowns, max(each.runs for each in speeds), f"{os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
