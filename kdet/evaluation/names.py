"""Pairing a model's classes with a dataset's."""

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


def pair_names(names: Sequence[str], others: Sequence[str]) -> list[int]:
    """The index of each name in `others`, or -1."""
    index = {name: n for n, name in enumerate(others)}
    own = set(names)

    def find(name: str) -> int:
        other = _OTHER_SPELLING.get(name, name)
        return index.get(name, -1 if other in own else index.get(other, -1))

    return [find(name) for name in names]
