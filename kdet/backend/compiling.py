"""A model's methods, compiled for the backend and kept for as long as the model lives."""

import weakref
from collections.abc import Callable
from typing import Any

import keras

_FUNCTIONS: weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run(method: Any, inputs: Any) -> Any:
    """Like `predict_on_batch` for another of a model's methods, such as `model.shortlist`."""
    model = method.__self__
    shapes = (tuple(x.shape[1:]) for x in keras.tree.flatten(inputs))
    key, functions = (method.__name__, model.jit_compile, *shapes), _FUNCTIONS.setdefault(model, {})
    if key not in functions:
        functions[key] = _compiled(weakref.WeakMethod(method), model.variables, model.jit_compile)
    return keras.tree.map_structure(keras.ops.convert_to_numpy, functions[key](inputs))


def forget(model: keras.Model) -> None:
    _FUNCTIONS.pop(model, None)


def _compiled(method: Any, variables: list[keras.Variable], xla: bool) -> Callable[[Any], Any]:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        options = {"jit_compile": xla, "reduce_retracing": True, "autograph": False}
        return tf.function(lambda inputs: method()(inputs), **options)
    import jax

    @jax.jit
    def stateless(values: list[Any], inputs: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return method()(inputs)

    return lambda inputs: stateless([variable.value for variable in variables], inputs)
