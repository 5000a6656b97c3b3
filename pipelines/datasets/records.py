"""What a reader gives, as the files state it, and the checked records that are made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kdet.evaluation.types import Truth
from kdet.storage.reading import MB

UNSPLIT = "all"  # the name of a set of images that the dataset assigns to no split

MAX_BOXES = 20_000  # in one image
MAX_LABEL_BYTES = 16 * MB  # of one image's XML or text file
TOO_MANY_BOXES = f"more than the limit of {MAX_BOXES:,} boxes in one image"


@dataclass(frozen=True, slots=True)
class Record:
    """One image, with boxes in its upright pixels."""

    path: Path
    size: tuple[int, int]  # height, width
    truth: Truth
    image_id: int | str  # how a COCO results file refers to the image
    category_ids: Mapping[int | str, int]  # the label for each class id in such a file
    image_label: int = -1  # the class of an image that has a label in place of boxes
    digest: str = ""  # of the image file's bytes
    origin: tuple[int, int] | None = None  # the top and left, if this is only a tile of `size`
    whole: tuple[int, int] | None = None  # the size of the image that such a tile is cut from
    thumbnail: str = ""  # for finding near-duplicates
    bit_depth: int = 0  # that its values need, if its file has 16 bits


class Object(NamedTuple):
    """One box as a file states it."""

    x1: float
    y1: float
    x2: float
    y2: float
    name: str
    line: int | None = None
    crowd: bool = False
    difficult: bool = False
    area: float = 0.0  # of the mask, if known


class Entry(NamedTuple):
    """One image as the files state it. It need not exist."""

    image: Path
    image_id: int | str
    source: Path  # the file that holds its objects
    objects: Sequence[Object] = ()
    size: tuple[float, float] = (0, 0)  # height and width, if stated
    line: int | None = None


class Part(NamedTuple):
    """One split."""

    entries: list[Entry]
    categories: Mapping[int | str, str]  # the ids that results use, and their class names
    fractions: bool = False  # boxes are fractions of the image
    ignores_exif: bool = False  # the format's own tools show pixels as they are stored


class Annotations(NamedTuple):
    class_names: list[str]
    splits: dict[str, Part]  # any of "train", "val", "test" and UNSPLIT

    @classmethod
    def from_categories(cls, splits: dict[str, Part]) -> "Annotations":
        """One class list by name, since ids may differ between splits."""
        names = (name for part in splits.values() for name in part.categories.values())
        return cls(list(dict.fromkeys(names)), splits)


def ids_from_zero(class_names: Sequence[str]) -> dict[int | str, str]:
    """Category ids for formats that have none."""
    return dict(enumerate(class_names))


def number(text: str) -> float:
    """Parse a number that has a decimal point or a decimal comma."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a number") from None


def stated_size(height: object, width: object) -> tuple[float, float]:
    """A size that makes no sense becomes zeros. That does no harm: the image's own is used."""
    try:
        size = float(str(height)), float(str(width))
    except ValueError:
        return 0, 0
    return size if all(0 < side < 1e9 for side in size) else (0, 0)


def id_text(key: object) -> str:
    """Ids pair as text, since exports mix 7, 7.0 and "7"."""
    return str(key).removesuffix(".0") if type(key) is float else str(key)
