"""Finding images that are not where their labels say: in `--images`, or elsewhere nearby."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    above,
    loose,
    path_splits,
    subfolders,
    without_upload_id,
)
from kdet.pipelines.datasets.problems import ASSUMED, REFUSED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Entry, Part
from kdet.pipelines.images.pillow_files import SUFFIXES, upright_size
from kdet.storage.paths import visible_files
from kdet.storage.reading import FileError

AMBIGUOUS = "Images that could be any of several files"

LEVELS_UP = 3
LEVELS_DOWN = 4
MOST_NAMESAKES = 8  # that are told apart by their split, suffix and size

Key = tuple[str, ...]


class ImageIndex:
    """The images under some folders, by every end of their paths.

    With `by_name`, the folders' own names may give their images a split.
    """

    def __init__(
        self, folders: Sequence[Path], depth: int | None = None, by_name: bool = True
    ) -> None:
        self.images: dict[Key, list[Path]] = defaultdict(list)
        inner = {}
        for folder in folders:
            for image in visible_files(folder, SUFFIXES, depth):
                parts = (folder.name, *image.parts[len(folder.parts) :])
                inner[image] = Path(*parts[0 if by_name else 1 : -1])
                for key in _ends(parts):
                    self.images[key].append(image)
        splits = path_splits(inner.values())
        self.splits = {image: splits[folder] for image, folder in inner.items()}

    def namesakes(self, image: Path) -> list[Path]:
        """Those that share the longest end of the path, whatever their suffix."""
        keys = _ends(image.parts)
        keys.append((without_upload_id(keys[-1][0]),))
        return next((self.images[key] for key in keys if key in self.images), [])


def _ends(parts: Sequence[str]) -> list[Key]:
    """The longest first."""
    *folders, name = map(loose, parts)
    stem, suffix = os.path.splitext(name)
    whole = (*folders, stem if suffix in SUFFIXES else name)
    return [whole[start:] for start in range(len(whole))]


def with_given_images(
    parts: dict[str, Part], folders: Sequence[Path], only_missing: bool, problems: Problems
) -> dict[str, Part]:
    """Take the images from `folders`. One that is not there stays as its labels name it."""
    index, missing = ImageIndex(folders), _missing(parts)
    moved = {}
    for split, part in parts.items():
        found = {}
        for entry in part.entries:
            if only_missing and entry.image not in missing:
                continue
            options = _best(index.namesakes(entry.image), entry, split, index)
            if len(options) == 1:
                found[entry.image] = options[0]
            elif options and entry.image in missing:
                _note_ambiguous(REFUSED, entry, options, problems)
        moved[split] = _moved(part, found)
    return moved


def with_nearby_images(
    parts: dict[str, Part], dataset: Path, needed: bool, problems: Problems
) -> dict[str, Part]:
    """Look for missing images in the dataset's folder, and in folders of images above it.

    If they are `needed`, a split is refused when its images could be those of several folders.
    """
    if not (missing := _missing(parts)):
        return parts
    home = dataset if dataset.is_dir() else dataset.parent
    present = {entry.image for part in parts.values() for entry in part.entries} - missing
    parts = dict(parts)
    for level, folders in enumerate(_places(home)):
        lacking = {s: [e for e in p.entries if e.image in missing] for s, p in parts.items()}
        # Outside the dataset, only a split that has no image at all is looked for.
        is_empty = {s: len(entries) == len(parts[s].entries) for s, entries in lacking.items()}
        wanted = [s for s, entries in lacking.items() if entries and (is_empty[s] or not level)]
        if not wanted:
            break
        index = ImageIndex(folders, LEVELS_DOWN, by_name=level > 0)
        barred = _taken_or_copies(present, index)
        for split in wanted:
            options = [_guesses(entry, split, index, barred) for entry in lacking[split]]
            if is_empty[split] and 2 * sum(map(bool, options)) <= len(options):
                continue  # a few namesakes are chance
            found = {}
            for entry, files in zip(lacking[split], options, strict=True):
                if len(files) == 1:
                    found[entry.image] = files[0]
                elif files:
                    kind = REFUSED if needed and is_empty[split] else AMBIGUOUS
                    _note_ambiguous(kind, entry, files, problems)
                    missing.discard(entry.image)  # the search for it ends here
            parts[split] = _moved(parts[split], found)
            if found:
                place = os.path.commonpath([image.absolute().parent for image in found.values()])
                problems.add(ASSUMED, place, f"{len(found)} missing images are taken from here")
    return parts


def _missing(parts: dict[str, Part]) -> set[Path]:
    """Listing each folder once is far quicker than asking for each file."""
    listings: dict[str, set[str]] = {}
    missing = set()
    for part in parts.values():
        for entry in part.entries:
            folder, _, name = str(entry.image).rpartition(os.sep)
            if folder not in listings:
                listings[folder] = set()
                with suppress(OSError, ValueError):
                    listings[folder].update(os.listdir(folder or "."))
            if name not in listings[folder] and not os.path.exists(entry.image):
                missing.add(entry.image)
    return missing


def _places(home: Path) -> Iterator[list[Path]]:
    """The dataset's folder, and then at each level above it the folders named for images."""
    yield [home]
    for _ in range(LEVELS_UP):
        home = above(home)
        usual = (*IMAGE_FOLDERS[:-1], *SPLIT_WORDS)
        yield [f for f in subfolders(home) if re.sub(r"\d{4}$", "", f.name.lower()) in usual]


def _taken_or_copies(present: set[Path], index: ImageIndex) -> set[Path]:
    """The images that are in use, and folders that repeat them, as those of masks do."""
    taken = set(map(os.path.abspath, present))
    stems = {loose(image.stem) for image in present}
    barred = {image for image in index.splits if os.path.abspath(image) in taken}
    copies = {i.parent for i in index.splits.keys() - barred if loose(i.stem) in stems}
    # A split's own folder may use the names of another's again.
    return barred | {
        i for i, split in index.splits.items() if i.parent in copies and split == UNSPLIT
    }


def _guesses(entry: Entry, split: str, index: ImageIndex, barred: set[Path]) -> list[Path]:
    options = index.namesakes(entry.image)
    if len(options) > MOST_NAMESAKES:
        return options
    options = [image for image in options if image not in barred and _has_size(image, entry)]
    if split != UNSPLIT:
        options = [image for image in options if index.splits[image] in (split, UNSPLIT)]
    return _best(options, entry, split, index)


def _best(options: list[Path], entry: Entry, split: str, index: ImageIndex) -> list[Path]:
    if not 1 < len(options) <= MOST_NAMESAKES:
        return options
    suffix = entry.image.suffix.lower()
    fits = [(index.splits[i] == split != UNSPLIT, i.suffix.lower() == suffix) for i in options]
    return [image for image, fit in zip(options, fits, strict=True) if fit == max(fits)]


def _has_size(image: Path, entry: Entry) -> bool:
    try:
        return not all(entry.size) or sorted(upright_size(image)) == sorted(entry.size)
    except FileError:
        return False


def _moved(part: Part, found: dict[Path, Path]) -> Part:
    """Two names never get one image."""
    claims = Counter(found.values())
    sure = {old: new for old, new in found.items() if claims[new] == 1}
    return part._replace(
        entries=[e._replace(image=sure.get(e.image, e.image)) for e in part.entries]
    )


def _note_ambiguous(kind: str, entry: Entry, options: list[Path], problems: Problems) -> None:
    first, second = options[:2]
    message = f"{entry.image.name} may be {first} or {second}; give the right folder as --images"
    problems.add(kind, entry.source, message, entry.line)
