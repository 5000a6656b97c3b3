"""An export that is one file, run without TensorFlow or Keras."""

from pathlib import Path
from threading import Lock

import numpy as np

from kdet.evaluation.types import Detections
from kdet.padding import FILL
from kdet.pipelines.images import canvas
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.images.tiles import Size, cut, merged, tiles_of
from kdet.pipelines.inference.exports.description import INCOMPLETE, Export
from kdet.pipelines.portable.formats import PORTABLE, Format
from kdet.storage.reading import MB, FileError, read_bytes

MOST_BYTES = 2048 * MB  # that either format can hold


def portable_file(path: Path) -> tuple[Path, Format] | None:
    """The file that `path` is, or that the version folder `path` holds, with its format."""
    for format in PORTABLE.values():
        if path.suffix.lower() == format.suffix and not path.is_dir():
            return path, format
        if (path / format.file_name).is_file():
            return path / format.file_name, format
    return None


class PortableModel(Export):
    """The graph sees one canvas, so resizing and tiles are done here."""

    def __init__(self, file: Path, format: Format) -> None:
        self.file, self._lock = file, Lock()
        content, module = read_bytes(file, MOST_BYTES), format.for_running()
        try:
            self._session = module.session(content)
        except Exception as error:  # a runtime's errors share no base class
            raise FileError(file, f"{INCOMPLETE}, or is not a {format.suffix} model") from error
        if self._session.description is None:
            raise FileError(file, "not a model that kdet exported")
        super().__init__(self._session.description, file)
        if self.resize not in canvas.RESIZE_RULES or self.search_size:
            raise FileError(file, INCOMPLETE)
        # A graph that does not fit its description fails here, and is not blamed on a picture.
        self.detect_on_canvas(np.full((*self.image_size, 3), FILL, "uint8"))

    def detect_in(self, source: Path | np.ndarray) -> tuple[Size, Detections]:
        pixels = upright_pixels(source, self.bit_depth)
        size = (pixels.shape[0], pixels.shape[1])
        if not self.tile:
            return size, self._detect_whole(pixels)
        parts = [
            (tile, self._detect_whole(cut(pixels, tile.origin, self.tile)))
            for tile in tiles_of(size, self.tile)
        ]
        return size, merged(parts, size, self.nms_threshold)

    def detect_on_canvas(self, pixels: np.ndarray) -> Detections:
        """The graph's whole list for a picture of `image_size`."""
        try:
            with self._lock:
                boxes, scores, labels, _ = self._session(np.ascontiguousarray(pixels)[None])
            found = Detections(boxes[0], scores[0], labels[0]).select(labels[0] >= 0)
            is_sound = found.boxes.shape[1:] == (4,) and found.labels.dtype.kind == "i"
            is_sound &= bool((found.labels < len(self.class_names)).all())
        except Exception as error:
            raise FileError(self.file, INCOMPLETE) from error
        if not is_sound:
            raise FileError(self.file, INCOMPLETE)
        return found

    def _detect_whole(self, pixels: np.ndarray) -> Detections:
        fitted = canvas.fitted(pixels, self.image_size, self.resize)
        return fitted.in_picture(self.detect_on_canvas(fitted.pixels))
