"""A host whose gate the test controls, and the comparison of its pushed-down and plain graphs."""

import numpy as np

import nms_onnx
from tests.support import runner

WIDTH = 6  # a box and one keypoint
HEAD = {
    "outputs": [{"fields": ["box", "keypoints", "classes"], "layout": "map", "per_level": True}],
    "boxes": {"coding": "distances"},
    "scores": {"classes": 1, "activation": "sigmoid"},
}


def host_with(net, branch):
    """Each level is `branch(features)` and a logit that is the red channel at the cell's top left pixel."""
    red = np.float32([1, 0, 0]).reshape(1, 3, 1, 1)
    maps = [
        net.g.concat([branch(x), net.image.apply("Conv", red, strides=[stride] * 2) + x.sum(1) * 1e-3], 1)
        for x, stride in zip(net.levels, net.strides, strict=True)
    ]
    return net.model(maps)


def gated_images(batch, height, width):
    """Images in which no cell passes, only border cells, a few, and all."""
    random = np.random.default_rng(0)
    border = np.ones((batch, height, width), bool)
    border[:, 1:-16, 1:-16] = False
    some = random.random(border.shape) < 0.1
    some[0] = batch == 1 and some[0]  # the first of several images is empty
    for passes in (np.zeros_like(border), border, some, np.ones_like(border)):
        images = random.random((batch, 3, height, width), np.float32)
        images[:, 0] += np.where(passes, 0, -3)
        yield images, passes[:, ::8, ::8].any()


def assert_same_before_and_after(network, free, head=HEAD):
    pushed, plain = (
        nms_onnx.inspect(network, head=head, iou=1.0, max_det=400, pushdown=each) for each in (True, False)
    )
    run_pushed, run_plain = runner(pushed.model), runner(plain.model)
    for images, any_pass in gated_images(*((2, 80, 112) if free else (1, 64, 96))):
        after, before = run_pushed(images=images), run_plain(images=images)
        assert before["num_dets"].any() == any_pass
        for name, values in before.items():
            np.testing.assert_allclose(after[name], values, rtol=2e-4, atol=2e-4 * np.abs(values).max(), err_msg=name)
    return pushed.pushdown
