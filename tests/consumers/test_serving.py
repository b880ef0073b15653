"""The HTTP example, started as its docstring says."""

import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from PIL import Image

from tests import patches
from tests.support import ROOT


@pytest.fixture(scope="module")
def post(require, tmp_path_factory):
    require("fastapi")
    require("uvicorn")
    model = patches.saved(tmp_path_factory.mktemp("serving") / "m.onnx")
    command = [sys.executable, "-m", "docs.examples.serve", model, "--port", "0"]

    def send(body, **headers):
        with closing(HTTPConnection(host, timeout=60)) as connection:
            connection.request("POST", "/detect", body, headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            host = next(found[1] for line in server.stderr if (found := re.search(r"running on http://(\S+)", line)))
            assert host.startswith("127.0.0.1:")
            yield send
        finally:
            server.kill()


def png(**options):
    file = io.BytesIO()
    Image.fromarray(patches.photo(**options)).save(file, "PNG")
    return file.getvalue()


def test_each_of_many_clients_gets_its_own_detections(post):
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(post, [png(classes=[number % 3]) for number in range(12)]))
    names = [(status, [each["category_name"] for each in found]) for status, found in replies]
    assert names == [(200, [name]) for name in patches.NAMES * 4]
    assert replies[2][1][0]["bbox"] == pytest.approx([96, 13, 96, 51], abs=2)
    assert post(png(classes=[])) == (200, [])


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b"", "not a photo"), (b"m.onnx", "not a photo"), (png()[:200], "damaged"), (b"P6 8000 8000 255\n", "size limit")],
    ids=["empty", "name", "cut", "huge"],
)
def test_a_bad_photo_gets_its_cause(post, body, cause):
    status, reply = post(body)
    assert (status, cause in reply["detail"]) == (422, True)


def test_forms_and_large_uploads_are_refused(post):
    assert post(png(), **{"Content-Type": "multipart/form-data; boundary=x"})[0] == 415
    largest = png().ljust(20 * 2**20)
    assert [post(body)[0] for body in (largest, largest + b" ", iter([largest, b" "]))] == [200, 413, 413]
