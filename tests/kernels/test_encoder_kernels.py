import pytest

from tests.support.kernel_cases_encoder import WINDOWS, check_looking_ahead, check_pool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN


@pytest.mark.parametrize("window", WINDOWS)
def test_attention_that_looks_ahead(kernels, window):
    check_looking_ahead(kernels, window)


@pytest.mark.parametrize("largest", [False, True])
def test_pooling(kernels, largest):
    check_pool(kernels, largest)
