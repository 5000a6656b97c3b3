"""What a user asks to have read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kdet.pipelines.datasets.joining.classes import ClassChoice, class_map
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote

Paths = StrPath | Iterable[StrPath]


class Request(NamedTuple):
    """The fields are the training settings of the same names."""

    data: tuple[str, ...] = ()
    val_data: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    classes: dict[str, str] | None = None

    def updated(
        self,
        data: Paths | None = None,
        val_data: Paths | None = None,
        images: Paths | None = None,
        classes: ClassChoice | None = None,
    ) -> "Request":
        """With whatever is given in place of its own."""
        return Request(
            path_texts(data) or self.data,
            path_texts(val_data) or self.val_data,
            path_texts(images) or self.images,
            class_map(classes) if classes else self.classes,
        )

    def holds(self, place: StrPath) -> bool:
        """Whether a path or URL lies in one of the datasets."""
        for path in (*self.data, *self.val_data):
            if is_remote(place):
                if str(place).startswith(f"{path.rstrip('/')}/"):
                    return True
            elif Path(place).resolve().is_relative_to(Path(path).resolve()):
                return True
        return False

    def settings(self) -> dict[str, Any]:
        return {key: value or None for key, value in self._asdict().items()}


def path_texts(paths: Paths | None) -> tuple[str, ...]:
    """One path or several, each once."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    return tuple(dict.fromkeys(os.fspath(path) for path in given))
