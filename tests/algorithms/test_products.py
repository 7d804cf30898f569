"""The shortcuts for large matrix products, at small sizes, against plain products in float64."""

import pytest
import torch

import downslope as ds
from downslope.algorithms import products

from support.helpers import make_params

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat(1, 1, 2)[:, :, : x.shape[2]],
}


@pytest.fixture(params=[False, True], ids=["torch", "onednn"])
def shortcuts(request, monkeypatch):
    """Small matrices count as large, on any CPU."""
    if request.param and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("torch has no oneDNN")
    sizes = {"_LEAST_WORK": 1, "_LEAST_SIDE": 2, "_STRIP": 8, "_BLOCK": 1, "_LEAST_ROWS": 16}
    for name, size in sizes.items():
        monkeypatch.setattr(products, name, size)
    monkeypatch.setattr(products, "_has_faster_onednn", lambda: request.param)


def integers(*shape):
    """Their products are exact in float32, in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


@pytest.mark.parametrize("sides", [(37, 9, 21), (37, 41, 5)])
def test_products_in_any_layout(shortcuts, sides):
    a, b = integers(2, *sides[:2]), integers(2, *sides[1:])
    exact = (a.double() @ b.double()).float()
    for left in LAYOUTS.values():
        for right in LAYOUTS.values():
            out = torch.full_like(exact, torch.nan)
            products.product(left(a), right(b), out)
            assert torch.equal(out, exact)
            found = products.product(left(a), right(b))
            assert torch.equal(found, exact)
            assert found.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_symmetric_products_in_uneven_strips(shortcuts, layout, dtype):
    x = LAYOUTS[layout](integers(2, 75, 11).to(dtype))
    gram = x.double() @ x.double().mT
    assert torch.equal(products.gram_of(x), gram.to(dtype))
    found = products.quadratic(gram.to(dtype), -4, 2)
    torch.testing.assert_close(found, (2 * gram @ gram - 4 * gram).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_average_of_gram_matrices(shortcuts, layout):
    x, grams = LAYOUTS[layout](integers(2, 75, 11)), torch.full((2, 75, 75), torch.nan)
    first, second = (it.double() @ it.double().mT for it in (x.flip(1), x))
    products.update_gram(grams, x.flip(1), 0)
    products.update_gram(grams, x, 0.75)
    assert torch.equal(grams.double(), 0.75 * first + 0.25 * second)


@pytest.mark.parametrize("recipe", [{"type": "apollo", "rank": 8}, {"type": "kl_shampoo"}])
def test_steps_and_their_predicted_memory_take_the_shortcuts(shortcuts, recipe):
    runs = [make_params([(70, 40), (40, 70)], it) for it in (torch.float32, torch.float64)]
    start = [it.detach().clone() for it in runs[0]]
    for params in runs:
        for param, values in zip(params, start, strict=True):
            param.data.copy_(values)
        optimizer = ds.build(params, recipe)
        assert "left out" not in str(optimizer.memory())
        for step in range(2):
            for param in params:
                param.grad = integers(*param.shape).roll(step).to(param.dtype)
            optimizer.step()
    for narrow, wide, first in zip(*runs, start, strict=True):
        assert (narrow - wide).norm() < 1e-4 * (wide - first).norm()
