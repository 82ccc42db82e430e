"""The kernels that pack and quantize weights at load, against torch."""

import pytest
import torch

from tests.support import kernel_cases as cases
from triolet.kernels.plain import dequantize
from triolet.model.quantization.quantize import quantize, quantize_for

pytestmark = pytest.mark.parametrize("kernels", ["numba"], indirect=True)


@pytest.mark.parametrize("form", cases.FLOAT_FORMS)
def test_views_are_packed_as_their_copies_are(kernels, form):
    whole = cases.random_weight(form, 90, 700)  # a row is staged in several chunks
    for view in (whole[3:80:2, 5:690], whole.T, whole[:1, :1], whole[:1].expand(33, -1)):
        packed, rows = kernels.pack(view), cases.poisoned(*view.shape)
        assert torch.equal(packed.data, kernels.pack(view.contiguous()).data)
        kernels.embed(rows, packed, cases.indices(range(len(view))), 1.0)
        assert torch.equal(rows, view.float())


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("form", cases.FLOAT_FORMS)
def test_quantizing_loses_what_torch_loses(kernels, form, kind):
    cases.check_quantize(kernels, form, kind)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_weight_that_is_not_finite_spoils_its_own_group(kernels, kind):
    weight = torch.randn(2, 64)
    weight[0, 3], weight[1, 60] = torch.nan, torch.inf
    for found in (quantize_for(kernels, weight, kind), quantize(weight, kind)):
        assert dequantize(found).isfinite().view(4, 32).sum(1).tolist() == [0, 32, 32, 0]
