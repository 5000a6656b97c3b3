"""Detect with LiteRT, NumPy and Pillow: python litert_detect.py model.tflite photo.jpg"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import Model
from PIL import Image, ImageOps


def fitted(photo, about):
    """The model's canvas, and the scale and the offset of the photo on it, as x and y."""
    canvas, size = np.array(about["image_size"][::-1]), np.array(photo.size)
    scale = canvas / size if about["resize"] == "stretch" else min(canvas / size)
    extent = np.maximum(np.round(size * scale), 1).astype(int)
    is_centred = about["resize"] == "centred"
    offset = (canvas - extent) // 2 * is_centred
    picture = Image.new("RGB", canvas.tolist(), (128 if is_centred else 114,) * 3)
    picture.paste(photo.resize(extent.tolist(), Image.Resampling.BILINEAR), offset.tolist())
    return np.asarray(picture), extent / size, offset


content = Path(sys.argv[1]).read_bytes()
model = Model.GetRootAs(content)
entries = {entry.Name(): entry for entry in map(model.Metadata, range(model.MetadataLength()))}
about = json.loads(model.Buffers(entries[b"kdet"].Buffer()).DataAsNumpy().tobytes())
if about["tile"]:
    sys.exit("This model works on tiles, which kdet predict cuts and this example does not.")

photo = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
pixels, scale, offset = fitted(photo, about)
found = Interpreter(model_content=content).get_signature_runner()(images=pixels[None])
for row in range(found["count"][0]):
    corners = ((found["boxes"][0, row].reshape(2, 2) - offset) / scale).clip(0, photo.size)
    label, score = about["class_names"][found["labels"][0, row]], float(found["scores"][0, row])
    print(json.dumps({"box": corners.ravel().round(2).tolist(), "label": label, "score": score}))
