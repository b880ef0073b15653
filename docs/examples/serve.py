"""Serve a model over HTTP with FastAPI. Post a photo, and get its detections as JSON.

    pip install nms-onnx fastapi uvicorn
    python serve.py model_nms.onnx
    curl --data-binary @photo.jpg http://127.0.0.1:8000/detect

It asks for no password, and so listens only on this machine. To serve others, put it behind a proxy that does.
"""

import argparse
import asyncio
import warnings

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from PIL import Image

from nms_onnx import Detector, InputError

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000  # a small file can hold a huge picture
MAX_CONNECTIONS = 32  # each may hold an upload; any more get 503


def create_app(model: str) -> FastAPI:
    app, detector = FastAPI(), Detector(model)
    runs = asyncio.Semaphore(2)  # one photo is decoded while another is in the model

    @app.post("/detect")
    async def detect(request: Request) -> list[dict]:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the photo itself as the body, not a form.")
        photo = bytearray()
        async for chunk in request.stream():  # counted as it comes, since the stated length may be absent
            photo += chunk
            if len(photo) > MAX_BYTES:
                raise HTTPException(413, f"the photo is larger than {MAX_BYTES:,} bytes.")
        try:
            async with runs:
                return await asyncio.to_thread(lambda: detector(photo).to_dict())
        except InputError as error:
            raise HTTPException(422, str(error)) from error

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above this, and refuses above twice this
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    uvicorn.run(create_app(options.model), host=options.host, port=options.port, limit_concurrency=MAX_CONNECTIONS)
