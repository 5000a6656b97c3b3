import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kdet.backend.kernel_gradient import convolve
from tests.helpers.support import gradient, reference


@pytest.mark.one_backend
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (2, 2, 0)])
def test_values_and_gradients_match_torch(size, stride, padding):
    torch, rng = reference("torch"), np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("float32") for s in ((2, 7, 10, 3), (size, size, 3, 4)))
    theirs = [torch.tensor(array, requires_grad=True) for array in (x, kernel)]
    planes, filters = theirs[0].permute(0, 3, 1, 2), theirs[1].permute(3, 2, 0, 1)
    expected = torch.nn.functional.conv2d(planes, filters, None, stride, padding).sin()
    expected.sum().backward()

    def ours(x, kernel):
        return keras.ops.sin(convolve(*map(keras.ops.array, (x, kernel)), stride, padding))

    assert_allclose(ours(x, kernel), expected.detach().permute(0, 2, 3, 1), atol=1e-5)
    assert_allclose(gradient(lambda x: ours(x, kernel), x), theirs[0].grad, atol=1e-4)
    assert_allclose(gradient(lambda kernel: ours(x, kernel), kernel), theirs[1].grad, atol=1e-4)
