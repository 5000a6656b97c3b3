"""Pictures in the forms that a notebook shows."""

import base64
import html
import io

from PIL import Image

LONGEST_SIDE = 1024  # a notebook keeps every picture in its own file


def small_jpeg(picture: Image.Image) -> bytes:
    """Reduces `picture` itself."""
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def figure(jpeg: bytes | None, caption: str) -> str:
    """HTML. Figures stand side by side as far as they fit."""
    image = ""
    if jpeg is not None:
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        image = f'<img src="{source}" style="max-width: 100%">'
    text = html.escape(caption.encode(errors="replace").decode())
    style = "display: inline-block; vertical-align: top; margin: 4px; max-width: 480px"
    return f'<figure style="{style}">{image}<figcaption>{text}</figcaption></figure>'
