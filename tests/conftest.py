import gc
import os
import signal
from pathlib import Path

import pytest
from PIL import Image

# ONNX Runtime and OpenVINO report usage unless these are set before they load.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, so threads of their own would only spin
    os.environ.update(ORT_INTRA_OP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from nms_onnx.emit.pushdown import costs
from nms_onnx.runtime.media.synthetic import generate_pictures


def pytest_collection_finish():
    """`append` runs the garbage collector often, which would go through every collected test each time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def zoo():
    """The folder of real models and photos that NMS_ONNX_ZOO names."""
    if not os.environ.get("NMS_ONNX_ZOO"):
        pytest.skip("NMS_ONNX_ZOO does not name the zoo")
    return Path(os.environ["NMS_ONNX_ZOO"])


@pytest.fixture
def always_push():
    """Push down as far as the rules reach. On models as small as the tests', the cost model would decline."""
    with costs.use_costs(costs.ALWAYS_PUSH):
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of three generated photos."""
    folder = tmp_path_factory.mktemp("photos")
    for number, photo in enumerate(generate_pictures(3, (200, 150))):
        Image.fromarray(photo).save(folder / f"{number}.png")
    return folder
