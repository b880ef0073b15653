"""A fixed camera's model on OpenVINO and onnxruntime-web, each with its own state, against ONNX Runtime's results."""

import numpy as np
import pytest

from nms_onnx.ir.loading import load
from scripts.checks.runtime_adapters import ENGINES
from tests.emit.test_fixed_camera import Camera, draw, written


@pytest.mark.parametrize("name", ["openvino", "wasm"])
def test_the_state_is_passed_along_elsewhere(name, require):
    require(name)
    ours, theirs = Camera(refresh=6), ENGINES[name]().open(load(written(refresh=6)))
    one, two = draw((100, 200, 160, 260)), draw((20, 20, 80, 80), (400, 300, 460, 360))
    state, ages = ours.state, []
    for number, frame in enumerate(
        [draw(), draw(), one, one, draw(), two, two, two, two[::-1, ::-1] // 8 * 7, two[:300], two[:300]]
    ):
        if number == 10:
            state, ours.state = (np.full_like(state, np.nan),) * 2
        ours(frame)
        got = theirs({"image": np.ascontiguousarray(frame[None]), "state": state})
        for output, values in got.items():
            np.testing.assert_allclose(values, ours.outputs[output], 1e-4, 1e-2, err_msg=f"{output} of frame {number}")
        state = got["next_state"].copy()
        ages.append(state[10])
    assert ages == [0, 1, 2, 3, 4, 5, 0, 1, 0, 0, 0]
