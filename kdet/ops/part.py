"""The base class of the pieces that a dense detector is put together from."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import keras


@dataclass(frozen=True)
class Part:
    """Settings without weights. A subclass is a frozen dataclass that is registered with Keras."""

    def changed(self, **values: Any) -> Self:
        """A copy with those of `values` that are not `None`."""
        return replace(self, **{key: value for key, value in values.items() if value is not None})

    def get_config(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
