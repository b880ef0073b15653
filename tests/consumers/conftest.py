import os

import pytest

from scripts.checks.runtime_adapters import ENGINES, missing


@pytest.fixture(scope="session")
def require():
    """Skips the test where something is not installed, or fails it if NMS_ONNX_REQUIRE_ALL is set."""

    def check(name):
        if reason := missing(name):
            (pytest.fail if os.environ.get("NMS_ONNX_REQUIRE_ALL") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session", params=ENGINES)
def engine(request, require):
    require(request.param)
    return ENGINES[request.param]()
