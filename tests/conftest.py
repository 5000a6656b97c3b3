import gc
import os
from pathlib import Path

import pytest

from tests.helpers.support import unavailable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Compiling takes far longer than running here.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
gc.set_threshold(100_000)  # tracing makes millions of objects, and few are garbage

if os.environ.get("KERAS_BACKEND") != "jax":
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
