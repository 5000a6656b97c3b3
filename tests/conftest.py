import gc
import os
import tempfile
from pathlib import Path

import pytest

from tests.helpers.support import unavailable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Otherwise OpenVINO loads libraries that bypass the Makefile's tcmalloc, and they crash.
os.environ["TBB_ENABLE_SANITIZERS"] = "1"
# Compiling takes far longer than running here.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
gc.set_threshold(100_000)  # tracing makes millions of objects, and few are garbage


def pytest_configure(config):
    on_jax = os.environ.get("KERAS_BACKEND") == "jax"
    if on_jax and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        share_jaxs_programs(config)
    if config.getoption("numprocesses", None):  # this process only deals the tests out
        return
    if "tcmalloc" in os.environ.get("LD_PRELOAD", ""):
        del os.environ["LD_PRELOAD"]  # what the tests start runs as it does for users
    if not on_jax:
        start_tensorflow()


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would search every traced graph for garbage, several times


def share_jaxs_programs(config):
    """JAX compiles each eager operation for each shape. This way, only one worker of a run does."""
    folder = tempfile.TemporaryDirectory(prefix="kdet-jax-")
    config.add_cleanup(folder.cleanup)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def start_tensorflow():
    import tensorflow as tf

    # For the tests that ask for a strategy. It must be set before TensorFlow's first operation.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KDET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if "KDET_TEST_DATA" not in os.environ:
        unavailable("set KDET_TEST_DATA to the folder of real datasets (docs/development.md)")
    return Path(os.environ["KDET_TEST_DATA"]).resolve()
