"""Opens a saved detector in a process that has imported kdet and Keras, and nothing else."""

import multiprocessing

import keras

import kdet  # noqa: F401

_PROCESSES = multiprocessing.get_context("forkserver")  # which spares each one the imports
_PROCESSES.set_forkserver_preload([__name__])


def reloaded(file, x):
    """Its detections on `x`, its class names and its optimizer's steps."""
    with _PROCESSES.Pool(1) as pool:
        return pool.apply(_reload, (file, x))


def _reload(file, x):
    if file.stem == "anchor-free":
        import tests.helpers.anchor_free  # noqa: F401

    model = keras.saving.load_model(file)
    return model.predict_on_batch(x), list(model.class_names), int(model.optimizer.iterations)
