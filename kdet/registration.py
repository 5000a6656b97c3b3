"""Makes kdet's classes known to Keras without importing Keras early.

`keras.saving.load_model` must work after a bare `import kdet`, yet `kdet --help` runs that same
import and must not start TensorFlow. So the classes are registered as soon as Keras has been
imported, by whoever imports it.

That can be one of kdet's own subpackages. Each therefore imports Keras on the first line of its
`__init__`, before any of its modules is half loaded, and library code imports from modules, never
from the names that an `__init__` re-exports. Only `kdet.backend` does not, since `import kdet`
needs it before Keras.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def register_with_keras() -> None:
    if sys.modules.get("keras"):
        _register()
    else:
        sys.meta_path.insert(0, _AfterKeras())


def _register() -> None:
    # The catalog imports every detector, and they import every layer and loss.
    importlib.import_module("kdet.detectors.catalog")
    importlib.import_module("kdet.networks.fixed_layers")  # only users' backbones have these


class _AfterKeras:
    """An import finder that leaves Keras to the usual loader, and registers afterwards."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "keras" else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            loader.exec_module = execute_and_register
        return spec
