"""Small models with random weights that end as exporters end theirs: in TopK, in NMS, or in queries."""

import numpy as np
from onnx import TensorProto, helper

from nms_onnx.ir.builder import FLOAT, INT64
from nms_onnx.ir.editor import Editor, declare_value
from tests import builders
from tests.builders import FEATURES, Net

CLASSES = 4
SIZE = (96, 64)


class Ending:
    """A YOLOv8 to put an ending on. `boxes` are [B,N,4] corners, `scores` [B,N,C], and `extras` [B,N,E] or None."""

    def __init__(self, task="detect", classes=CLASSES, **options):
        self.bare = builders.yolov8(classes, task, class_bias=-1.5, **options)
        self.editor = Editor(self.bare, "ending")
        self.g, self.classes = self.editor.g, classes
        self.rows = self.editor.detach("output0").transpose(0, 2, 1)
        self.centres, self.scores = self.rows.slice(0, 4, 2), self.rows.slice(4, 4 + classes, 2)
        middle, half = self.centres.slice(0, 2, 2), self.centres.slice(2, 4, 2) / 2.0
        self.boxes = self.centres if task == "obb" else self.g.concat([middle - half, middle + half], 2)
        self.extras = None if task == "detect" else self.rows.slice(4 + classes, 1000, 2)

    def nms(self, boxes, scores, per_class, iou, conf=None):
        """[R,3]: image, class, box."""
        return self.g.op("NonMaxSuppression", boxes, scores, [per_class], [iou], *([] if conf is None else [[conf]]))

    def model(self, metadata=None, **outputs):
        kept = [value for value in self.editor.outputs if value.name == "output1"]
        self.editor.set_outputs([*(self.g.named(tensor, name).name for name, tensor in outputs.items()), *kept])
        self.editor.metadata |= metadata or {}
        return self.editor.finish()


def best_pairs(boxes, scores, classes, count, extras=None):
    """Boxes [B,K,4], scores [B,K], int64 classes [B,K] and extras of the best (box, class) pairs."""
    values, pairs = scores.apply("Flatten", axis=1).top(count)
    which = (pairs // classes).unsqueeze(2)

    def picked(table):
        return table.take_along(which.apply("Expand", table.g.vector(1, 1, table.dim(2))), 1)

    return picked(boxes), values, pairs.apply("Mod", classes), None if extras is None else picked(extras)


def joined(boxes, scores, classes, extras=None):
    parts = [boxes, scores.unsqueeze(-1), classes.cast(FLOAT).unsqueeze(-1)]
    return boxes.g.concat(parts if extras is None else [*parts, extras], -1)


def end_to_end(task="detect", count=40, step=None, **options):
    """As YOLOv10: [B,K,6+E]. With a `step`, its scores are quantised as coarsely as pixels are."""
    end = Ending(task, **options)
    if step:
        end.scores = end.scores.apply("QuantizeLinear", step).apply("DequantizeLinear", step)
    return end.model(
        {"end2end": "True"}, rows=joined(*best_pairs(end.boxes, end.scores, end.classes, count, end.extras))
    )


def shortlist():
    """The best boxes with all their scores, which leaves the choice of class and NMS to the caller."""
    end = Ending()
    return end.model(rows=end.rows.take(end.scores.max(2, keep=False).top(30)[1].reshape(-1), 1))


def class_offsets(task="detect", conf=0.3, iou=0.5, count=25, agnostic=False, **options):
    """As Ultralytics: each box's best class, a filter, one NMS over boxes moved apart by class, and padding."""
    end = Ending(task, **options)
    scores, labels = end.scores.max(2, keep=False).take(0), end.scores.apply("ArgMax", axis=2, keepdims=0).take(0)
    passing = (scores > conf).nonzero()
    tables = [end.boxes.take(0), scores, labels, *([] if end.extras is None else [end.extras.take(0)])]
    boxes, scores, labels, *extras = (table.take(passing) for table in tables)
    apart = boxes if agnostic else boxes + labels.cast(FLOAT).unsqueeze(1) * 4096.0
    kept = end.nms(apart.unsqueeze(0), scores.reshape(1, 1, -1), 10**6, iou).take(2, 1).slice(0, count, 0)
    rows = joined(*(table.take(kept) for table in (boxes, scores, labels, *extras)))
    return end.model(rows=rows.pad([0, 0], [count - kept.dim(0), 0]).unsqueeze(0))


def joined_first():
    """As YOLOv5's own NMS when it is traced: box, score and class are joined, then filtered, then picked."""
    end = Ending()
    rows = joined(
        end.boxes.take(0), end.scores.take(0).max(1, keep=False), end.scores.take(0).apply("ArgMax", axis=1, keepdims=0)
    )
    rows = rows.take((rows.take(4, 1) > 0.3).nonzero())
    apart = rows.slice(0, 4, 1) + rows.slice(5, 6, 1) * 4096.0
    kept = end.nms(apart.unsqueeze(0), rows.take(4, 1).reshape(1, 1, -1), 25, 0.5).take(2, 1)
    return end.model(rows=rows.take(kept))


def by_class(per_class=50, image_number=True):
    """As YOLOv7 and YOLO-NAS: NMS on every class's scores, and one list of image, box, class and score."""
    end = Ending()
    scores = end.scores.transpose(0, 2, 1)
    kept = end.nms(end.boxes, scores, per_class, 0.4, 0.35)
    boxes = end.boxes.apply("GatherND", kept.take([0, 2], 1))
    numbers = kept.cast(FLOAT)
    parts = [numbers.slice(0, 1, 1), boxes, numbers.slice(1, 2, 1), scores.apply("GatherND", kept).unsqueeze(1)]
    return end.model(rows=end.g.concat(parts if image_number else parts[1:], 1))


def indices_with_fed_thresholds():
    """All boxes and scores and the operator's own result, with its cap and thresholds as inputs."""
    end = Ending()
    kinds = {"cap": INT64, "iou": FLOAT, "conf": FLOAT}
    scores = end.scores.transpose(0, 2, 1)
    fed = [end.editor.cut(name, kind, [1]) for name, kind in kinds.items()]
    return end.model(boxes=end.boxes, scores=scores, kept=end.g.op("NonMaxSuppression", end.boxes, scores, *fed))


def mmdeploy(cap=100, batched=False, end=None):
    """A shortlist, NMS by class, one row of zeros added, and the best `cap` of the rows that there then are.

    For a free batch it blanks the other images' rows, and there we decode only the shortlist, as its RetinaNet does.
    """
    end = end or Ending()
    g, best = end.g, end.scores.max(2, keep=False).top(120)[1].reshape(-1)
    scores, boxes = end.scores.take(best, 1).transpose(0, 2, 1), end.boxes.take(best, 1)
    if batched:
        centres = end.centres.reshape(-1, 4).take(best).reshape(1, 120, 4)
        middle, half = centres.slice(0, 2, 2), centres.slice(2, 4, 2) * 0.5
        boxes = g.concat([middle - half, middle + half], 2)
    kept = end.nms(boxes, scores, 200, 0.5, 0.3)
    labels, which = kept.take(1, 1), kept.take(2, 1)
    found = scores.reshape(-1).take(which + labels * 120).reshape(1, -1, 1)
    rows, labels = g.concat([boxes.take(which, 1), found], 2), labels.unsqueeze(0)
    if batched:
        is_own = kept.take(0, 1).equals(0).unsqueeze(0)
        rows, labels = g.where(is_own.unsqueeze(2), rows, 0.0), g.where(is_own, labels, -1)
    rows, labels = g.concat([rows, np.zeros((1, 1, 5), np.float32)], 1), g.concat([labels, [[0]]], 1)
    order = g.op_outputs("TopK", 2, rows.take(-1, 2), g.smaller(cap, rows.dim(1)), axis=1)[1].squeeze(0)
    return end.model(dets=rows.take(order, 1), labels=labels.take(order, 1))


def paddle(conf=0.025, end=None):
    """As Paddle2ONNX: boxes over a scale factor, and a list of class, score and box. It fails if one box is kept."""
    end = end or Ending()
    boxes = end.boxes / end.editor.cut("scale_factor", FLOAT, [1, 2]).take([1, 0, 1, 0], 1).reshape(-1, 1, 4)
    scores = end.scores.transpose(0, 2, 1)
    kept = end.nms(boxes, scores, 1000, 0.6, conf)
    labels, which = kept.take([1], 1), kept.take([2], 1)
    found = scores.reshape(-1).take((labels * scores.dim(2) + which).reshape(-1))
    found, order = end.g.op_outputs("TopK", 2, found, end.g.smaller(100, found.dim(0)))
    labels, which = (column.apply("Squeeze").take(order) for column in (labels, which))
    parts = [labels.cast(FLOAT).reshape(1, -1, 1), found.reshape(1, -1, 1), boxes.take(which, 1)]
    rows = end.g.concat(parts, 2).squeeze(0)
    model = end.model(rows=rows, count=rows.dim(0))
    model.graph.name = "PaddlePaddle Graph 0"
    return model


def tensorflow(in_loop=False, order="yx", fractions=True):
    """Fractions with y first, classes from 1, the best 12 in three outputs. In a Loop, as tf.map_fn puts it."""
    end = Ending()
    corners = end.boxes / np.float32(SIZE * 2) if fractions else end.boxes
    corners = corners.take([1, 0, 3, 2], 2) if order == "yx" else corners
    scores = end.scores.transpose(0, 2, 1)
    if in_loop:
        scores = scores**0.5  # so that none can be planted
        step = helper.make_node(
            "NonMaxSuppression", [corners.name, "its scores", *_constants(end, [12], [0.6], [0.2])], ["kept"]
        )
        nodes = [helper.make_node("Identity", ["carried"], ["its scores"]), step]
        nodes += [helper.make_node("Identity", [old], [new]) for old, new in (("go", "on"), ("carried", "still"))]
        inputs = [
            declare_value("step", INT64, []),
            declare_value("go", TensorProto.BOOL, []),
            declare_value("carried", FLOAT),
        ]
        outputs = [
            declare_value("on", TensorProto.BOOL, []),
            declare_value("still", FLOAT),
            declare_value("kept", INT64),
        ]
        body = helper.make_graph(nodes, "body", inputs, outputs)
        kept = end.g.op_outputs("Loop", 2, 1, True, scores * 1.0001, body=body)[1].take(0)
        found = (scores * scores).apply("GatherND", kept)
    else:
        kept = end.nms(corners, scores, 12, 0.6, 0.2)
        found = scores.apply("GatherND", kept)
    count = end.g.smaller(12, kept.dim(0))
    best, order = end.g.op_outputs("TopK", 2, found, count)
    kept = kept.take(order)
    boxes = corners.apply("GatherND", kept.take([0, 2], 1)).pad([0, 0], [12 - count, 0])
    best, labels = (x.pad([0], [12 - count]) for x in (best, (kept.take(1, 1) + 1).cast(FLOAT)))
    return end.model(boxes=boxes.unsqueeze(0), labels=labels.unsqueeze(0), scores=best.unsqueeze(0), count=count)


def _constants(end, *values):
    return [end.g.constant(value).name for value in values]


def by_level():
    """As RetinaNet: each level picks its own pairs and only then decodes; NMS in an If; boxes scaled after it."""
    net = Net()
    g, picked, scale = net.g, [], np.array([1.5, 1, 1.5, 1], np.float32)
    for level, stride in zip(net.levels, net.strides, strict=True):
        scores = net.rows(net.branch(level, CLASSES, bias=-1.5), CLASSES).take(0).apply("Sigmoid").reshape(-1)
        pairs = (scores > 0.3).nonzero()
        points = (net.cells(level).reshape(2, -1).transpose(1, 0).take(pairs // CLASSES) + 0.5) * float(stride)
        half = net.rows(net.branch(level, 2, gain=0.5), 2).take(0).take(pairs // CLASSES).apply("Exp") * (2.0 * stride)
        boxes = (g.concat([points - half, points + half], 1) / scale).apply("Clip", 0.0, 64.0)
        picked.append((boxes, scores.take(pairs), pairs.apply("Mod", CLASSES)))
    boxes, scores, labels = (g.concat(each, 0) for each in zip(*picked, strict=True))
    apart = (boxes + labels.cast(FLOAT).unsqueeze(1) * 1000.0).unsqueeze(0)
    inner = g.subgraph()
    kept = inner.op("NonMaxSuppression", apart, scores.reshape(1, 1, -1), [10**6], [0.55]).take(2, 1)
    nothing = helper.make_node("Identity", [g.constant(np.zeros(0, np.int64)).name], ["nothing"])
    branches = {
        "then_branch": helper.make_graph([nothing], "empty", [], [declare_value("nothing", INT64)]),
        "else_branch": helper.make_graph(inner.nodes, "nms", [], [declare_value(kept.name, INT64)]),
    }
    kept = g.op("If", scores.dim(0).equals(0), **branches).slice(0, 30, 0)
    return net.model(
        {"boxes": boxes.take(kept) * scale, "scores": scores.take(kept), "labels": labels.take(kept).cast(FLOAT)}
    )


def two_stages(least_proposal=None, draw_masks=None):
    """A first NMS proposes boxes, a layer scores them, a second NMS keeps 20, and another layer follows.

    That is `draw_masks`, a function of the Ending and the final boxes, if it is given.
    """
    end = Ending()
    proposed = end.nms(end.boxes, end.scores.max(2).transpose(0, 2, 1), 40, 0.7, least_proposal).take(2, 1)
    boxes, features = end.boxes.take(proposed, 1), end.scores.take(0).take(proposed)
    weights = np.random.default_rng(0).normal(0, 4, (CLASSES, CLASSES + 1)).astype(np.float32)
    logits = (features @ weights).apply("Reshape", end.g.vector(proposed.dim(0), -1))
    scores = logits.apply("Softmax", axis=1).slice(1, 100, 1).transpose(1, 0).unsqueeze(0)
    kept = end.nms(boxes, scores, 100, 0.5, 0.2)
    best, order = end.g.op_outputs("TopK", 2, scores.apply("GatherND", kept), end.g.smaller(20, kept.dim(0)))
    kept = kept.take(order)
    boxes = boxes.apply("GatherND", kept.take([0, 2], 1))
    masks = draw_masks(end, boxes) if draw_masks else boxes @ weights
    return end.model(boxes=boxes, labels=kept.take(1, 1) + 1, scores=best, masks=masks)


def plugin(op_type="EfficientNMS_TRT", centres=False, **attributes):
    """The bare model, and the one with a TensorRT plugin after it."""
    end = Ending()
    boxes = end.centres if centres else end.boxes
    inputs = [boxes if op_type.startswith("Efficient") else boxes.unsqueeze(2), end.scores]
    names = ["num_dets", "det_boxes", "det_scores", "det_classes"]
    end.g.nodes.append(helper.make_node(op_type, [each.name for each in inputs], names, domain="TRT", **attributes))
    end.editor.set_outputs(names)
    model = end.editor.finish()
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    return end.bare, model


class Queries(Net):
    """24 queries that attend to each other. `boxes` are [B,Q,4] centres and sizes as fractions."""

    def __init__(self, bias, mask=False, **options):
        super().__init__(**options)
        tokens = self.rows(self.levels[1], FEATURES)
        if mask:
            self.inputs.append(
                declare_value("pixel_mask", INT64, [self.inputs[0].type.tensor_type.shape.dim[0].dim_value, 64, 64])
            )
            tokens = tokens * self.g.tensor("pixel_mask").cast(FLOAT).max(2).max(1)
        tokens = tokens + (tokens @ tokens.transpose(0, 2, 1)).apply("Softmax", axis=2) @ tokens
        self.boxes = (self.linear(tokens, 4, 0.5) + np.array([0, 0, -1, -1], np.float32)).apply("Sigmoid")
        self.logits = self.linear(tokens, len(bias), 0.3) + np.array(bias, np.float32)

    def linear(self, x, width, gain):
        return x @ self.random.normal(0, gain, (FEATURES, width)).astype(np.float32)

    def corners(self):
        middle, half = self.boxes.slice(0, 2, 2), self.boxes.slice(2, 4, 2) / 2.0
        return self.g.concat([middle - half, middle + half], 2)

    def given(self, name, kind):
        self.inputs.append(declare_value(name, kind, [1, 2]))
        return self.g.tensor(name).cast(FLOAT)


def detr_with_rows(size_order="wh", scale_factor=False):
    """As D-FINE, which takes the photo's size, or as PaddleDetection, which takes a size and a scale factor."""
    net = Queries([-2] * CLASSES)
    size = net.given("size", FLOAT if scale_factor else INT64)
    size = size / net.given("scale", FLOAT) if scale_factor else size
    size = size.take([size_order.index(side) for side in "whwh"], 1).unsqueeze(1)
    boxes, scores, labels, _ = best_pairs(net.corners() * size, net.logits.apply("Sigmoid"), CLASSES, 50)
    return net.model({"labels": labels.cast(FLOAT), "boxes": boxes, "scores": scores})


def efficientdet(end=None):
    """As AutoML's, through tf2onnx: the best logit by pooling, one NMS across classes, y first, classes from 1.

    It pads its indices, so that a row without a score repeats the first box.
    """
    end = end or Ending()
    logits = (end.scores / (1.0 - end.scores)).apply("Log")
    scores = logits.apply("GlobalMaxPool").squeeze(2).apply("Sigmoid").squeeze(0)
    boxes = end.boxes.take([1, 0, 3, 2], 2).squeeze(0)
    kept = end.nms(boxes.unsqueeze(0), scores.reshape(1, 1, -1), 30, 0.5, 0.3).take(2, 1)
    padded, scores = (each.pad([0], [30 - kept.dim(0)]) for each in (kept, scores.take(kept)))
    labels = (logits.apply("ArgMax", axis=2, keepdims=0).squeeze(0).take(padded) + 1).cast(FLOAT)
    outputs = {"boxes": boxes.take(padded), "scores": scores, "labels": labels}
    return end.model(**{name: tensor.unsqueeze(0) for name, tensor in outputs.items()})
