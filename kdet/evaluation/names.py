"""Pairing a model's classes with a dataset's."""

import unicodedata
from collections.abc import Sequence

# Darknet's coco.names keeps VOC's spelling of these.
_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_OTHER_SPELLING = _SPELLINGS | {coco: voc for voc, coco in _SPELLINGS.items()}


def composed(name: str) -> str:
    """One Unicode form, since an accent may be part of its letter or follow it."""
    return unicodedata.normalize("NFC", name)


def pair_names(names: Sequence[str], others: Sequence[str]) -> list[int]:
    """The index of each name in `others`, or -1."""
    index = {composed(name): n for n, name in enumerate(others)}
    names = [composed(name) for name in names]
    own = set(names)

    def find(name: str) -> int:
        other = _OTHER_SPELLING.get(name, name)
        return index.get(name, -1 if other in own else index.get(other, -1))

    return [find(name) for name in names]
