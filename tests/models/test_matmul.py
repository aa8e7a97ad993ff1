"""The CPU's hand-written products against NumPy, in the forms for CPUs with and without AVX-512."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sft import process
from sft.models.kernels import matmul


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_and_its_gradients_are_numpys(monkeypatch, has_avx512, transposed):
    monkeypatch.setattr(matmul, "has_avx512", lambda: has_avx512)
    x, matrix, d_y = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((6, 5), (5, 7), (6, 7)))

    @jax.jit
    def both_ways(x, matrix):
        y, backward = jax.vjp(lambda x, m: matmul.matmul(x, m.T if transposed else m, transposed=transposed), x, matrix)
        return y, *backward(jnp.asarray(d_y))

    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], ("data",))):
        assert matmul.is_one_cpu()
        copied = re.findall(r"f32\[(\d),6\] = layout_constraint", str(jax.make_jaxpr(both_ways)(x, matrix)))
        assert copied == ["5"] * has_avx512  # `x`, which is narrower than `d_y`.
        found = both_ways(x, matrix)
    for ours, expected in zip(found, (x @ matrix, d_y @ matrix.T, x.T @ d_y), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_avx512_is_found_where_numpys_own_table_has_it():
    features = np._core._multiarray_umath.__cpu_features__
    assert process.has_avx512() == features.get("AVX512_SKX", False)
