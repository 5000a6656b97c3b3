import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kdet.muon import STEP_RMS, MuonWithAdam


def after_three_steps(optimizer, shape, flat=None):
    rng = np.random.default_rng(0)
    weight = keras.Variable(rng.normal(size=shape).astype("float32").reshape(flat or shape))
    for gradient in rng.normal(size=(3, *shape)).astype("float32"):
        optimizer.apply([keras.ops.array(gradient.reshape(weight.shape))], [weight])
    return weight.numpy().reshape(shape)


@pytest.mark.parametrize("shape", [(3, 3, 16, 20), (1, 1, 16, 40), (24, 16)])
def test_kernels_move_as_keras_moves_a_matrix(shape):
    theirs = keras.optimizers.Muon(0.1, momentum=0.9, weight_decay=0, ns_steps=5, rms_rate=STEP_RMS)
    expected = after_three_steps(theirs, shape, flat=(-1, shape[-1]))
    assert_allclose(after_three_steps(MuonWithAdam(learning_rate=0.1), shape), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(20,), (5, 5, 1, 32), (3, 3, 16, 4), (1, 20, 20), (400, 400)])
def test_vectors_and_narrow_or_costly_kernels_move_as_under_adam(shape):
    expected = after_three_steps(keras.optimizers.Adam(0.1), shape)
    assert_allclose(after_three_steps(MuonWithAdam(learning_rate=0.1), shape), expected, atol=1e-5)
