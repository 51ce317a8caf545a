import pytest
from harness import random_array


def bench_product(bench, name, a, b, limit=None):
    def build(lib):
        left, right = lib.from_numpy(a).clone(), lib.from_numpy(b).clone()
        return lambda: left @ right

    amount = {"flops": 2 * a.size * b.shape[-1]} if b.ndim > 1 else {"moved_bytes": a.nbytes}
    bench(name, build, numpy=lambda: a @ b, limit=limit, **amount)


@pytest.mark.parametrize("n", [256, 512, 1024, 2048])
def test_square(bench, n):
    bench_product(bench, f"GEMM {n}", random_array(n, n), random_array(n, n, seed=1), limit=1.15)


def test_ragged(bench):
    bench_product(bench, "GEMM 701x1003x509", random_array(701, 1003), random_array(1003, 509))


def test_transposed(bench):
    a, b = random_array(1024, 1024), random_array(1024, 1024, seed=1)
    bench_product(bench, "GEMM 1024, A transposed", a.T, b)
    bench_product(bench, "GEMM 1024, B transposed", a, b.T)


def test_float64(bench):
    a = random_array(1024, 1024, dtype="float64")
    bench_product(bench, "GEMM 1024, float64", a, a + 1)


def test_batched(bench):
    bench_product(bench, "GEMM 64 of 128x32x128", random_array(64, 128, 32), random_array(64, 32, 128))


def test_matrix_vector(bench):
    a, x = random_array(2048, 2048), random_array(2048)
    bench_product(bench, "matrix-vector 2048", a, x)
    bench_product(bench, "matrix-vector 2048, transposed", a.T, x)
