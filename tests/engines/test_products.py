"""The matrix product, held to numpy's."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from ppo.accel.numba.kernels.products import multiply

GUARD = 20


def guarded(rng, rows, columns):
    """A matrix between NaNs, which spoil a result that reads past it."""
    room = np.full(rows * columns + 2 * GUARD, np.nan, np.float32)
    room[GUARD:-GUARD] = rng.standard_normal(rows * columns)
    return room[GUARD:-GUARD].reshape(rows, columns)


def check_products(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rows, inner, columns = rng.integers([1, 0, 0], [20, 20, 150]).tolist()
        out, b = guarded(rng, rows, columns), guarded(rng, inner, columns)
        a = guarded(rng, rows, inner) if rng.random() < 0.5 else guarded(rng, inner, rows).T
        start = out if rng.random() < 0.5 else guarded(rng, 1, columns)
        expected, last = start + a.astype(float) @ b, start[-1:].copy()
        multiply(out, start, a, b)
        assert np.allclose(out, expected, atol=1e-4)
        assert np.isnan(out.base).sum() == 2 * GUARD
        multiply(last, last, a[-1:].copy(), b)
        assert np.array_equal(last[0], out[-1]), "a row must not depend on its batch"


def test_products_of_any_shape_equal_numpys():
    check_products(0, 500)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
@pytest.mark.slow
def test_products_on_narrower_registers(features, tmp_path):
    if features and not np._core._multiarray_umath.__cpu_features__["AVX2"]:
        pytest.skip("needs AVX2")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    paths = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    program = "import test_products; test_products.check_products(1, 200)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | target | paths, check=True)
