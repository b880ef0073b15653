import os

import pytest

from scripts import accelerators
from scripts.engines import ENGINES, missing


@pytest.fixture(scope="session")
def require():
    """Skips the test where something is not installed, or fails it if NMS_ONNX_REQUIRE_ALL is set."""

    def check(name):
        if reason := (accelerators.missing if name in accelerators.PLUGINS else missing)(name):
            (pytest.fail if os.environ.get("NMS_ONNX_REQUIRE_ALL") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session", params=ENGINES)
def engine(request, require):
    require(request.param)
    return ENGINES[request.param]()
