"""Measure the constants of pushdown's cost model (nms_onnx/emit/pushdown/costs.py) on one thread of this CPU.

    python -m scripts.tools.measure_costs [ZOO]

With ZOO, which holds models/ and coco/images/, it also counts the cells that pass on real photos.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import helper

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import interleave
from nms_onnx.ir.builder import FLOAT, Builder, Tensor
from nms_onnx.ir.editor import declare_value
from nms_onnx.runtime.preprocessor import make_preprocessor
from scripts.benchmarks.harness import YOLO11N, list_photos, make_parser, print_header, print_row, read_feeds

SHAPE = (1, 64, 80, 80)  # the largest map of a 640x640 YOLO's box branch
VALUES = int(np.prod(SHAPE))
Layer = Callable[[Tensor], Tensor]


def chain(layer: Layer, length: int) -> Callable[[np.ndarray], object]:
    g = Builder(17)
    x = g.tensor("x")
    for _ in range(length):
        x = layer(x)
    graph = helper.make_graph(
        g.nodes, "chain", [declare_value("x", FLOAT, SHAPE)], [declare_value(x.name, FLOAT)], g.initializers
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = open_session(model.SerializeToString(), threads=1)
    return lambda values: session.run(None, {"x": values})


def microseconds(layer: Layer) -> float:
    """What one more `layer` adds to a chain of them."""
    values = np.random.default_rng(0).random(SHAPE, np.float32)
    short, long = interleave({"short": chain(layer, 2), "long": chain(layer, 12)}, [values] * 40).values()
    return (long.median_ms - short.median_ms) * 1000 / 10


def convolution(groups: int) -> Layer:
    weights = np.full((64, 64 // groups, 3, 3), groups / 576, np.float32)
    return lambda x: x.apply("Conv", weights, pads=[1] * 4, group=groups)


def int8_convolution(x: Tensor) -> Tensor:
    rounding = np.float32(1 / 255), np.uint8(0)
    weights = x.g.op("DequantizeLinear", np.ones((64, 64, 3, 3), np.int8), np.float32(1 / 576), np.int8(0))
    rounded = x.apply("QuantizeLinear", *rounding).apply("DequantizeLinear", *rounding)
    return rounded.apply("Conv", weights, pads=[1] * 4)


def small_node() -> float:
    """Each node runs once between two passes over more memory than the caches hold."""

    def nodes(count: int) -> Layer:
        def layer(x: Tensor) -> Tensor:
            x = x.slice(0, 1, 1).slice(0, 1, 2)
            for _ in range(count // 4):
                x = (x.take(np.arange(80)[::-1], 3) + 1.0).apply("Neg").slice(0, 1, 0)
            return x

        return layer

    def inputs() -> np.ndarray:
        np.ones(2**24).sum()
        return np.ones(SHAPE, np.float32)

    few, many = interleave(
        {"few": chain(nodes(4), 1), "many": chain(nodes(104), 1)}, (inputs() for _ in range(40))
    ).values()
    return (many.median_ms - few.median_ms) * 1000 / 100


def passing_cells(zoo: Path, threshold: float) -> float:
    result = nms_onnx.append(zoo / YOLO11N, conf=threshold, verify=False)
    mask, preprocessor = result.record.taps.candidates["mask"], make_preprocessor(result.record, "yolo11n")
    result.model.graph.output.add(name=mask)
    session = open_session(result.model.SerializeToString(), threads=1)
    feeds = (read_feeds(preprocessor, photo) for photo in list_photos(zoo, 32))
    return float(np.median([session.run([mask], each)[0].sum() for each in feeds]))


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("zoo", type=Path, nargs="?")
    zoo = parser.parse_args().zoo
    print_header("Constant", "Measured")
    print_row("node", f"{small_node():.1f}")
    rates = {
        "value": VALUES / microseconds(lambda x: x.apply("Neg") + x) * 2,
        "multiply_add": VALUES * 576 / microseconds(convolution(groups=1)),
        "depthwise_multiply_add": VALUES * 9 / microseconds(convolution(groups=64)),
        "int8_multiply_add": VALUES * 576 / microseconds(int8_convolution),
    }
    for name, rate in rates.items():
        print_row(name, f"1 / {rate:,.0f}")
    if zoo:
        usual, low = passing_cells(zoo, 0.25), passing_cells(zoo, 0.001)
        print_row("passing_cells", f"{usual:.0f}")
        print_row("passing_share", f"{usual / 8400:.4f}")
        print_row("passing_power", f"{np.log(low / usual) / np.log(0.25 / 0.001):.2f}")


if __name__ == "__main__":
    main()
