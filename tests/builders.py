"""Small convolutional detectors with random weights, in the output format of each family."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Builder

FEATURES = 8
YOLOV5_ANCHORS = [[[10, 13], [16, 30], [33, 23]], [[30, 61], [62, 45], [59, 119]], [[116, 90], [156, 198], [373, 326]]]
ULTRAFACE_SIZES = [[10, 16, 24], [32, 48], [64, 96], [128, 192, 256]]


class Net:
    """A backbone to hang a head on. `size` is (width, height) or None; `batch` is a number or None."""

    def __init__(self, size=(96, 64), batch=1, opset=17, strides=(8, 16, 32), seed=0, scale=1.0, input_axes="nchw",
                 input_type=FLOAT, channels=3):  # fmt: skip
        self.g, self.random = Builder(opset, "host"), np.random.default_rng(seed)
        self.size, self.strides = size, strides
        width, height = size or ("width", "height")
        dims = {"n": batch or "batch", "c": channels, "w": width, "h": height}
        self.inputs = [helper.make_tensor_value_info("images", input_type, [dims[axis] for axis in input_axes])]
        image = self.g.tensor("images")
        image = image if input_type == FLOAT else image.cast(FLOAT)
        image = image if "n" in input_axes else image.unsqueeze(0)
        self.image = image.transpose(0, 3, 1, 2) if input_axes.endswith("c") else image
        self.batch = batch or self.image.dim(0)
        x, stride, self.levels = self.image * (1 / 255 if input_type == TensorProto.UINT8 else scale) - 0.45, 1, []
        while stride < strides[-1]:
            x = self.conv(x, channels if stride == 1 else FEATURES, FEATURES, 3, stride=2, gain=2).apply("Tanh")
            stride *= 2
            self.levels += [x] * (stride in strides)

    def conv(self, x, inputs, outputs, kernel=1, stride=1, groups=1, bias=0.0, gain=1.0, **attributes):
        shape = (outputs, inputs // groups, kernel, kernel)
        weights = self.random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape).astype(np.float32)
        biases = (bias + self.random.normal(0, 0.1, outputs)).astype(np.float32)
        attributes = attributes or {"pads": [kernel // 2] * 4}
        return x.apply("Conv", weights, biases, strides=[stride] * 2, group=groups, **attributes)

    def branch(self, x, outputs, bias=0.0, gain=2.0, depth=1):
        for _ in range(depth):
            x = self.conv(x, FEATURES, FEATURES, 3, gain=2)
            x = x * x.apply("Sigmoid")
        return self.conv(x, FEATURES, outputs, bias=bias, gain=gain)

    def rows(self, x, width):
        """A map as [B, cells x anchors, width]."""
        return x.transpose(0, 2, 3, 1).reshape(self.batch, -1, width)

    def cells(self, x):
        """[2,H,W]: each cell's x and y, from the shape of the map `x`, as dynamic exports compute them."""
        height, width = x.dim(2), x.dim(3)
        shape = self.g.vector(1, height, width)
        xs, ys = self.g.arange(width).cast(FLOAT), self.g.arange(height).cast(FLOAT).unsqueeze(1)
        return self.g.concat([xs.apply("Expand", shape), ys.apply("Expand", shape)], 0)

    def model(self, outputs, metadata=None):
        if not isinstance(outputs, dict):
            outputs = {f"output{number}": tensor for number, tensor in enumerate(outputs)}
        infos = [helper.make_tensor_value_info(self.g.named(x, name).name, FLOAT, None) for name, x in outputs.items()]
        graph = helper.make_graph(self.g.nodes, "detector", self.inputs, infos, self.g.initializers)
        opsets = [helper.make_opsetid("", self.g.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
        helper.set_model_props(model, metadata or {})
        return model


def yolov8(classes=3, task="detect", points=(4, 3), bins=4, class_bias=-2.5, names=None, transposed=False, **options):
    """[B, 4+C+extras, N]. `task` is detect, pose, segment or obb."""
    net = options.get("net") or Net(**options)
    g = net.g

    def joined(width, **branch):
        return g.concat([net.branch(x, width, **branch).reshape(net.batch, width, -1) for x in net.levels], 2)

    grid = g.concat([net.cells(x).reshape(1, 2, -1) for x in net.levels], 2)
    blanks = [net.cells(x).reshape(1, 2, -1).slice(0, 1, 1) * 0.0 for x in net.levels]
    strides = g.concat([blank + float(stride) for blank, stride in zip(blanks, net.strides, strict=True)], 2)
    logits = joined(4 * bins, depth=2).reshape(net.batch, 4, bins, -1)
    if g.opset >= 13:
        weights = logits.transpose(0, 2, 1, 3).apply("Softmax", axis=1)
    else:
        weights = logits.transpose(0, 3, 1, 2).apply("Softmax", axis=3).transpose(0, 3, 2, 1)
    sides = weights.apply("Conv", np.arange(bins, dtype=np.float32).reshape(1, bins, 1, 1)).reshape(net.batch, 4, -1)
    low, high = grid + 0.5 - sides.slice(0, 2, 1), grid + 0.5 + sides.slice(2, 4, 1)
    parts = [g.concat([(low + high) / 2.0, high - low], 1) * strides, joined(classes, bias=class_bias).apply("Sigmoid")]
    others = []
    if task == "pose":
        count, values = points
        raw = joined(count * values).reshape(net.batch, count, values, -1)
        xy = (raw.slice(0, 2, 2) * 2.0 + grid) * strides
        visible = [raw.slice(2, 3, 2).apply("Sigmoid")] if values == 3 else []
        parts.append(g.concat([xy, *visible], 2).reshape(net.batch, count * values, -1))
    elif task == "segment":
        parts.append(joined(5))
        others.append(net.branch(net.levels[0], 5).apply("Relu"))
    elif task == "obb":
        parts.append((joined(1).apply("Sigmoid") - 0.25) * float(np.pi))
    output = g.concat(parts, 1)
    metadata = {"names": repr(dict(enumerate(names)))} if names else {}
    return net.model([output.transpose(0, 2, 1) if transposed else output, *others], metadata)


def yolov8_raw(classes=3, split=False, **options):
    net = Net(**options)
    pairs = [[net.branch(x, 64), net.branch(x, classes, bias=-2.5)] for x in net.levels]
    return net.model([x for pair in pairs for x in pair] if split else [net.g.concat(pair, 1) for pair in pairs])


def yolov5(classes=3, raw=False, **options):
    net, width, outputs = Net(**options), 5 + classes, []
    for x, stride, anchors in zip(net.levels, net.strides, YOLOV5_ANCHORS, strict=False):
        logits = net.conv(x, FEATURES, 3 * width, gain=2, bias=-0.7)
        if raw:
            outputs.append(logits)
            continue
        values = (
            logits.reshape(net.batch, 3, width, logits.dim(2), logits.dim(3)).transpose(0, 1, 3, 4, 2).apply("Sigmoid")
        )
        xy = (values.slice(0, 2, 4) * 2.0 + (net.cells(logits).transpose(1, 2, 0) - 0.5)) * float(stride)
        wh = (values.slice(2, 4, 4) * 2.0) ** 2 * np.float32(anchors).reshape(1, 3, 1, 1, 2)
        outputs.append(net.g.concat([xy, wh, values.slice(4, width, 4)], 4).reshape(net.batch, -1, width))
    return net.model(outputs if raw else [net.g.concat(outputs, 1)])


def yolox(classes=3, decoded=False, **options):
    net, levels = Net(scale=1 / 255, **options), []
    for x, stride in zip(net.levels, net.strides, strict=True):
        box = net.branch(x, 4, bias=0.7, gain=1)
        if decoded:
            box = net.g.concat([box.slice(0, 2, 1) + net.cells(x), box.slice(2, 4, 1).apply("Exp")], 1) * float(stride)
        scores = [net.branch(x, count, bias=-0.7).apply("Sigmoid") for count in (1, classes)]
        levels.append(net.g.concat([box, *scores], 1).reshape(net.batch, 5 + classes, -1))
    return net.model([net.g.concat(levels, 2).transpose(0, 2, 1)])


def nanodet(classes=3, **options):
    net = Net(**options)
    maps = [net.branch(x, classes + 32, bias=-2.0) for x in net.levels]
    scores = [net.rows(x.slice(0, classes, 1).apply("Sigmoid"), classes) for x in maps]
    return net.model([*scores, *(net.rows(x.slice(classes, classes + 32, 1), 32) for x in maps)])


def fastestdet(classes=3, **options):
    net = Net(**{"strides": (16,)} | options)
    (x,) = net.levels
    scores = net.branch(x, classes).transpose(0, 3, 2, 1).apply("Softmax", axis=3).transpose(0, 3, 2, 1)
    return net.model([net.g.concat([net.branch(x, 1, bias=-2.0).apply("Sigmoid"), net.branch(x, 4), scores], 1)])


def _joined_rows(net, per_cell, width, **branch):
    levels = zip(net.levels, per_cell, strict=True)
    return net.g.concat([net.rows(net.branch(x, count * width, **branch), width) for x, count in levels], 1)


def _softmax_scores(net, per_cell, classes):
    background = np.float32([3] + [0] * classes)
    levels = zip(net.levels, per_cell, strict=True)
    logits = [net.rows(net.branch(x, n * (classes + 1), bias=np.tile(background, n)), classes + 1) for x, n in levels]
    return net.g.concat(logits, 1).apply("Softmax", axis=2)


def ssd_priors(size, strides, sides):
    """[N,4]: cx, cy, w, h as fractions, clipped."""
    grids = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
    return np.float32(
        [
            ((x + 0.5) / columns, (y + 0.5) / rows, side / size[0], side / size[1])
            for (columns, rows), level in zip(grids, sides, strict=True)
            for y in range(rows)
            for x in range(columns)
            for side in level
        ]
    ).clip(0, 1)


def ultraface(classes=1, decoded=True, **options):
    net = Net(**{"strides": (8, 16, 32, 64)} | options)
    per_cell = [len(level) for level in ULTRAFACE_SIZES]
    scores, boxes = _softmax_scores(net, per_cell, classes), _joined_rows(net, per_cell, 4)
    if decoded:
        priors = ssd_priors(net.size, net.strides, ULTRAFACE_SIZES)[None]
        centre = boxes.slice(0, 2, 2) * 0.1 * priors[..., 2:] + priors[..., :2]
        half = (boxes.slice(2, 4, 2) * 0.2).apply("Exp") * priors[..., 2:] / 2.0
        boxes = net.g.concat([centre - half, centre + half], 2)
    return net.model({"scores": scores, "boxes": boxes})


def retinaface(classes=1, points=5, **options):
    net, per_cell = Net(scale=1 / 128, **options), [2, 2, 2]
    return net.model(
        [
            _joined_rows(net, per_cell, 4),
            _softmax_scores(net, per_cell, classes),
            _joined_rows(net, per_cell, 2 * points),
        ]
    )


def blazeface(classes=1, points=6, per_cell=(2, 6), **options):
    net = Net(**{"strides": (8, 16)} | options)
    boxes = _joined_rows(net, per_cell, 4 + 2 * points, bias=20.0, gain=6)
    return net.model([boxes, _joined_rows(net, per_cell, classes, bias=-2.5)])


def yunet(classes=1, **options):
    net = Net(scale=1 / 255, **options)
    scores = [net.rows(net.branch(x, n, bias=-2.0), n).apply("Sigmoid") for n in (classes, 1) for x in net.levels]
    return net.model([*scores, *(net.rows(net.branch(x, n, bias=0.7, gain=1), n) for n in (4, 10) for x in net.levels)])


def fastestv2(classes=3, **options):
    net, maps = Net(**{"strides": (16, 32)} | options), []
    for x in net.levels:
        scores = net.branch(x, classes).transpose(0, 2, 3, 1).apply("Softmax", axis=3).transpose(0, 3, 1, 2)
        box, objectness = net.branch(x, 12).apply("Sigmoid"), net.branch(x, 3, bias=-1.0).apply("Sigmoid")
        maps.append(net.g.concat([box, objectness, scores], 1).transpose(0, 2, 3, 1))
    return net.model(maps)


def centerface(**options):
    net = Net(scale=1 / 255, **{"strides": (4,)} | options)
    (x,) = net.levels
    maps = [net.branch(x, 2, bias=1.5, gain=0.5), net.branch(x, 2, gain=0.5), net.branch(x, 10, bias=0.5)]
    return net.model([net.branch(x, 1, bias=-2.0).apply("Sigmoid"), *maps])


def scrfd(classes=1, landmarks=True, batch_axis=True, **options):
    net = Net(**options)
    outputs = [net.rows(net.branch(x, 2 * classes, bias=-2.5), classes).apply("Sigmoid") for x in net.levels]
    outputs += [
        net.rows(net.branch(x, 2 * n, bias=2.0, gain=1), n) for n in (4, 10)[: 1 + landmarks] for x in net.levels
    ]
    return net.model(outputs if batch_axis else [x.squeeze(0) for x in outputs])


def pair(classes=3, coding="corners", order="xy", fractions=False, activation="sigmoid", background=False, **options):
    """Decoded boxes [B,N,4] and scores [B,N,C]. `activation` is what the graph applies: sigmoid, softmax or None."""
    net, boxes = Net(**options), []
    for x, stride in zip(net.levels, net.strides, strict=True):
        raw = net.branch(x, 4, gain=1)
        centre, size = raw.slice(0, 2, 1).apply("Tanh") + net.cells(x) + 0.5, raw.slice(2, 4, 1).apply("Exp") * 3.0
        forms = {"corners": [centre - size / 2.0, centre + size / 2.0], "top-left": [centre - size / 2.0, size]}
        box = net.g.concat(forms.get(coding, [centre, size]), 1)
        boxes.append(net.rows(box * float(stride), 4))
    boxes = net.g.concat(boxes, 1)
    boxes = boxes / np.float32(net.size * 2) if fractions else boxes
    bias = np.float32([1.0] * background + [-2.5] * classes)
    scores = _joined_rows(net, [1] * len(net.levels), len(bias), bias=bias)
    if activation:
        scores = scores.apply("Sigmoid") if activation == "sigmoid" else scores.apply("Softmax", axis=2)
    return net.model({"boxes": boxes.take([1, 0, 3, 2], 2) if order == "yx" else boxes, "scores": scores})


def in_float16(model):
    """A copy with every float32 tensor narrowed."""
    model = topology.copy_of(model)
    for tensor in topology.all_tensors(model):
        if tensor.data_type == FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == FLOAT:
            node.attribute[0].i = TensorProto.FLOAT16
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


# A preset for each way of decoding, with a builder of a model that it fits.
FAMILIES = {
    "yolov8": yolov8,
    "yolov8-raw": yolov8_raw,
    "yolov5": yolov5,
    "yolov5-raw": lambda **options: yolov5(raw=True, **options),
    "yolox": yolox,
    "nanodet": nanodet,
    "picodet": lambda **options: nanodet(**{"strides": (8, 16, 32, 64)} | options),
    "fastestdet": fastestdet,
    "ultraface": ultraface,
    "ultraface-priors": lambda **options: ultraface(decoded=False, **options),
    "retinaface": retinaface,
    "blazeface": blazeface,
    "yunet": yunet,
    "scrfd": scrfd,
    "pair": pair,
    "yolov4-raw": lambda **options: yolov5(raw=True, **options),
    "fastestv2": fastestv2,
    "centerface": centerface,
}
