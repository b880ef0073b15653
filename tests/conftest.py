import os
from pathlib import Path

import pytest

from nms_onnx.pushdown import costs


@pytest.fixture(scope="session")
def zoo():
    """The folder of real models and photos that NMS_ONNX_ZOO names."""
    if not os.environ.get("NMS_ONNX_ZOO"):
        pytest.skip("NMS_ONNX_ZOO does not name the zoo")
    return Path(os.environ["NMS_ONNX_ZOO"])


@pytest.fixture
def always_push(monkeypatch):
    """Push down as far as the rules reach. On models as small as the tests', the cost model would decline."""
    monkeypatch.setattr(costs, "saving", lambda *_: 1.0)
    monkeypatch.setattr(costs, "NODE", 0.0)
