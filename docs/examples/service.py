"""Usage: MODEL=runs/bccd uvicorn service:app"""

import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

import yolo9000

MAX_BODY_BYTES = 20 * 2**20
Image.MAX_IMAGE_PIXELS = 25_000_000  # Pillow refuses to decode twice as many

app = FastAPI()
detector = yolo9000.load(os.environ.get("MODEL", "base"))


@app.post("/detect")
async def detect_objects(request: Request, score: float | None = None):
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The image is larger than {MAX_BODY_BYTES} bytes.")
    try:
        detections = await run_in_threadpool(detector, body, score=score)
    except yolo9000.InputError as error:
        raise HTTPException(422, str(error)) from None
    return {"size": detections.image_size, "objects": detections.records()}
