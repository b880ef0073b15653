"""A fixed camera's model on other runtimes, each with its own state, against ONNX Runtime's results."""

import numpy as np
import pytest

from nms_onnx.ir.loading import load
from scripts.checks.runtime_adapters import ENGINES
from tests.emit.test_fixed_camera import draw, written
from tests.support import runner


@pytest.mark.parametrize("name", ["openvino", "wasm"])  # OpenCV goes wrong after a Loop that does not run
@pytest.mark.parametrize("options", [{}, {"tile": 384, "size": 192, "conf": 0.6}], ids=["windows", "tiles"])
def test_the_state_is_passed_along_elsewhere(name, options, require):
    require(name)
    model = written(**options)
    ours, theirs = runner(model), ENGINES[name]().open(load(model))
    one, two = draw((100, 200, 160, 260)), draw((20, 20, 80, 80), (400, 300, 460, 360))
    length, ages = model.graph.output[-1].type.tensor_type.shape.dim[0].dim_value, []
    expected = got = {"next_state": np.zeros(length, np.float32)}
    for number, frame in enumerate([draw(), draw(), one, draw(), two, two[:300], two[:300]]):
        if number == 6:
            expected = got = {"next_state": np.full(length, np.nan, np.float32)}
        expected = ours(image=frame[None], state=expected["next_state"])
        state = got["next_state"].copy()
        theirs({"image": one[None, ::-1].copy(), "state": state * 0})  # another camera shares the session
        got = theirs({"image": frame[None], "state": state})
        for output, values in expected.items():
            np.testing.assert_allclose(got[output], values, 1e-4, 2e-2, err_msg=f"{output} of frame {number}")
        ages.append(got["next_state"][10])
    assert ages == [0, 1, 2, 3, 4, 0, 0]
