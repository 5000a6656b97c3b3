"""Dividing one set of images into train and val.

Ranking by a hash of the name gives the same split on every machine and with every --seed, and
nearly the same one after images are added. A key stands for the images that count as one photo.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from kdet.pipelines.datasets.near_duplicates import look_alike_groups
from kdet.pipelines.datasets.records import Record, id_text

VAL_SHARE = 0.2
MAX_VAL_IMAGES = 5000

ROBOFLOW_MARK = ".rf."  # its augmented copies of a photo are named photo.rf.<hash>.jpg
MANY_NAMES = 20  # with this many in each folder, a name tells the photo: left/0001.jpg
CLIP_FRAMES = 10  # look-alikes that are a clip in a set of any size
STRAY_SHARE = 0.05  # any collection of photos repeats a few, which do not make it a set of clips
NEARLY_ALL = 0.75

Sides = tuple[list[Record], list[Record]]


def divide(pool: list[Record]) -> Sides:
    """Train and val, with copies of a photo and the frames of a clip on one side."""
    names = Counter(record.path.name for record in pool)
    recurring = {name for name, count in names.items() if count > 1}
    folders: dict[Path, list[int]] = defaultdict(list)
    for row, record in enumerate(pool):
        if record.path.name in recurring:
            folders[record.path.parent].append(row)
    # scene1/left.jpg and right.jpg are one scene, but cat/1.jpg and 2.jpg are not.
    by_class = len(recurring) > 1 and _is_one_folder_per_class(pool, folders.values())
    by_name = by_class or len(recurring) >= MANY_NAMES
    by_folder = not by_name and len(folders) >= len(recurring)
    alone = ([row] for rows in folders.values() for row in rows)
    keys = _with_copies_joined(pool, _own_keys(pool, folders.values() if by_folder else alone))
    if len(set(keys)) == 1:  # nothing else tells the images apart
        keys = [short_hash(f"{record.image_id} {record.path.name}") for record in pool]

    labels = [id_text(record.image_id) if recurring else record.path.name for record in pool]
    clips = _clips(pool, keys, labels)
    if by_name and not clips:
        return divide_by_name(pool)
    return _sides(pool, keys, _held_out(clips or [[key] for key in set(keys)]))


def divide_by_name(pool: list[Record]) -> Sides:
    """The split of the first release, which knows neither folders nor clips. It must not change."""
    keys = _with_copies_joined(pool, [short_hash(photo_name(record)) for record in pool])
    ranked = sorted(set(keys))
    return _sides(pool, keys, set(ranked[: _val_size(len(ranked))]))


def photo_name(record: Record) -> str:
    return record.path.name.partition(ROBOFLOW_MARK)[0]


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def _is_one_folder_per_class(pool: list[Record], folders: Iterable[list[int]]) -> bool:
    """Whether most folders have a class that no other has, which `val` would take from training."""
    classes = [{label for row in rows for label in pool[row].truth.labels} for rows in folders]
    homes = Counter(label for own in classes for label in own)
    return sum(any(homes[label] == 1 for label in own) for own in classes) > len(classes) / 2


def _own_keys(pool: list[Record], photos: Iterable[list[int]]) -> list[str]:
    """An image goes by its name, unless it is among the rows of one of `photos`."""
    keys = [short_hash(photo_name(record)) for record in pool]
    for rows in photos:
        # An id, unlike a path, is the same on every machine.
        key = min(short_hash(id_text(pool[row].image_id)) for row in rows)
        for row in rows:
            keys[row] = key
    return keys


def _with_copies_joined(pool: list[Record], own: list[str]) -> list[str]:
    """Each copy of a file takes the key of the first."""
    first: dict[str, str] = {}
    keys = [first.setdefault(r.digest or key, key) for r, key in zip(pool, own, strict=True)]
    return keys if len(first) > 1 else own  # if all are copies, only their names can divide them


def _clips(pool: list[Record], keys: list[str], labels: list[str]) -> list[list[str]]:
    """All keys, in groups of look-alikes that are ordered by label. Empty if there are no clips."""
    if len({record.digest for record in pool}) == 1:  # all are copies, or none was scanned
        return []
    order = sorted(range(len(pool)), key=lambda row: _natural(labels[row]))
    clips = look_alike_groups([keys[row] for row in order], [pool[row].thumbnail for row in order])
    photos = sum(map(len, clips))
    if photos - len(clips) > STRAY_SHARE * photos or max(map(len, clips)) >= CLIP_FRAMES:
        return clips
    return []


def _natural(name: str) -> str:
    """Sorts frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _held_out(clips: list[list[str]]) -> set[str]:
    """The keys for val: whole clips, or the end of one that is nearly the whole set."""
    total, longest = sum(map(len, clips)), max(clips, key=len)
    wanted = _val_size(total)
    if len(longest) > NEARLY_ALL * total:
        from_end = max(round(wanted * len(longest) / total), 1)
        others = [clip for clip in clips if clip is not longest]
        return {*longest[-from_end:], *_whole_clips(others, wanted - from_end)}
    held_out = _whole_clips(clips, wanted)
    if len(held_out) < wanted / 2:  # all that remain are too long, so take the least bad
        shortest = min((clip for clip in clips if clip[0] not in held_out), key=len)
        held_out.update(shortest)
    return held_out


def _whole_clips(clips: list[list[str]], wanted: int) -> set[str]:
    """In the order of their first keys, each clip that brings the count nearer to `wanted`."""
    taken: set[str] = set()
    for clip in sorted(clips):
        if len(taken) + len(clip) / 2 < wanted:
            taken.update(clip)
    return taken


def _val_size(photos: int) -> int:
    return min(max(round(VAL_SHARE * photos), 1), MAX_VAL_IMAGES)


def _sides(pool: list[Record], keys: Sequence[str], held_out: set[str]) -> Sides:
    pairs = list(zip(pool, keys, strict=True))
    return [r for r, k in pairs if k not in held_out], [r for r, k in pairs if k in held_out]
