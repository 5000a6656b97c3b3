"""What a prediction gives back: one picture's detections, as data, text or a picture."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.images import notebook
from kdet.pipelines.images.drawing import draw_detections, save_picture
from kdet.pipelines.images.live import LiveSource
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.images.video import read_frames

MOST_SHOWN = 12  # pictures of a list, in a notebook


@dataclass(frozen=True)
class Prediction:
    """One image's or frame's detections, best first, in its upright pixels."""

    image: Path | np.ndarray | LiveSource  # for a frame, the video, camera or stream
    boxes: np.ndarray  # [n, 4] xyxy
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n] indices into the model's class list
    class_names: list[str]  # [n]
    size: tuple[int, int]  # height and width
    frame: int | None = None  # from 0
    name: str = "image"  # the file's stem, with folders if two inputs share one
    bit_depth: int = 16  # the model's, for drawing
    pixels: np.ndarray | None = field(default=None, repr=False)  # only of a live frame
    time: float | None = None  # of a frame, in seconds from the start
    folders: tuple[str, ...] = ()  # that lead to the file from the folder that was given

    @property
    def stem(self) -> str:
        return self.name if self.frame is None else f"{self.name}_{self.frame:06}"

    @property
    def stem_with_folders(self) -> str:
        return "/".join([*self.folders, self.stem.rpartition("/")[2]])

    @property
    def detections(self) -> Detections:
        return Detections(self.boxes, self.scores, self.labels)

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.boxes.tolist(), self.class_names, self.scores.tolist(), strict=True)
        return {
            "image": None if isinstance(self.image, np.ndarray) else str(self.image),
            **({} if self.frame is None else {"frame": self.frame}),
            **({} if self.time is None else {"time": round(self.time, 3)}),
            "detections": [
                {"box": [round(v, 2) for v in box], "label": name, "score": round(score, 5)}
                for box, name, score in rows
            ],
        }

    def summary(self) -> str:
        """Like "film.mp4, frame 12 (0:00.48): 2 cat, 1 dog"."""
        where = self.name if isinstance(self.image, np.ndarray) else str(self.image)
        if self.frame is not None:
            where += f", frame {self.frame}"
        if self.time is not None:
            where += f" ({_clock(self.time)})"
        counts = Counter(self.class_names).most_common()
        return f"{where}: {', '.join(f'{count} {name}' for name, count in counts) or 'nothing'}"

    def draw(self, pixels: np.ndarray | None = None) -> Image.Image:
        """The picture with labelled boxes. It is read again, unless its `pixels` are given."""
        source = self._source() if pixels is None else np.asarray(pixels)
        picture = Image.fromarray(upright_pixels(source, self.bit_depth))
        return draw_detections(picture, self.detections, self.class_names)

    def _source(self) -> Path | np.ndarray:
        if isinstance(self.image, LiveSource):
            return np.asarray(self.pixels)
        if self.frame is not None and isinstance(self.image, Path):
            return next(read_frames(self.image, self.frame))
        return self.image

    def save_picture(self, folder: Path) -> Path:
        """Draw into `folder` under the image's own name, numbered if that is taken."""
        return save_picture(self.draw(), folder, self.stem)

    def _repr_jpeg_(self) -> bytes | None:
        """For notebooks, which show the text instead if the file is gone."""
        try:
            return notebook.small_jpeg(self.draw())
        except InputError:
            return None


class Predictions(list[Prediction]):
    """A list that a notebook shows as pictures."""

    def _repr_html_(self) -> str | None:
        parts = [
            notebook.figure(found._repr_jpeg_(), found.summary()) for found in self[:MOST_SHOWN]
        ]
        if len(self) > MOST_SHOWN:
            parts.append(f"<p>and {len(self) - MOST_SHOWN} more</p>")
        return "".join(parts) or None


def _clock(seconds: float) -> str:
    """As a video player shows it: 1:02.50, or 1:01:02.50."""
    minutes, hundredths = divmod(round(100 * seconds), 6000)
    hours, minutes = divmod(minutes, 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{start}:{hundredths / 100:05.2f}"
