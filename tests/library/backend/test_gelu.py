import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy.stats import norm

from kdet.backend import cpu

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("count", [101, cpu.WORTH_COMPILING])
def test_gelu_and_its_gradient_follow_the_normal_distribution(count):
    @tf.function
    def with_gradient(x):
        y = cpu.gelu(x)
        return y, tf.gradients(y, x)[0]

    x = np.linspace(-8, 8, count, dtype="float32")
    y, gradient = with_gradient(keras.ops.convert_to_tensor(x))
    assert_allclose(y, x * norm.cdf(x), atol=1e-5)
    assert_allclose(gradient, norm.cdf(x) + x * norm.pdf(x), atol=1e-5)
