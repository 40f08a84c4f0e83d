"""Lets a conversation in Python hold Pillow's images, as vLLM and transformers write them."""

import io
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from PIL import Image

from headway.text.chat.template import Message


def with_data_urls(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": list(map(_part, content))}


def _part(part: Any) -> Any:
    match part:
        case {"image_pil": Image.Image() as image} | {"image": Image.Image() as image}:
            return {"type": "image_url", "image_url": _data_url(image)}
        case {"type": "image", "url": url} | {"type": "image", "image": url}:
            return {"type": "image_url", "image_url": url}
    return part


def _data_url(image: Image.Image) -> str:
    file, exif = io.BytesIO(), image.info.get("exif", b"")
    storable = (
        image if image.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else image.convert("RGB")
    )
    storable.save(file, "PNG", compress_level=1, exif=exif)
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
