"""The transform and the projections, against matrices that are written out in full."""

import hashlib
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradwire
from gradwire.errors import UsageError
from gradwire.subspace import hadamard, projections
from gradwire.subspace.projections import KINDS, Dense, Fastfood

CPU = torch.device("cpu")


def sylvester(size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def explicit(kind, size, dim, seed):
    """P from its definition, with no shortcut."""
    random = np.random.RandomState([seed % 2**32, seed >> 32])
    if kind == "dense":
        matrix = random.standard_normal((dim, size)).T
        return torch.tensor(matrix / np.linalg.norm(matrix, axis=0))
    n = 2 ** math.ceil(math.log2(size))
    order, scales = random.permutation(n), random.standard_normal(n)
    signs = np.pad(2.0 * random.randint(2, size=dim, dtype=np.int32) - 1, (0, n - dim))
    whole = sylvester(n) @ np.diag(scales) @ np.eye(n)[order] @ sylvester(n) @ np.diag(signs)
    return torch.tensor(whole[:size, :dim] / math.sqrt(size * (scales**2).sum()))


@pytest.fixture(params=["torch", "fht-cpu"])
def kernel(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(hadamard, "compiled", lambda: None)
    elif hadamard.compiled() is None:
        pytest.skip("needs fht-cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transform_is_exact_on_whole_numbers_at_every_size(kernel, dtype):
    for power in range(23):
        values = torch.randint(-3, 4, (2**power,), dtype=dtype)
        # The matrix of a x b is the Kronecker product of those of a and b.
        sides = [2 ** ((power + at) // 4) for at in range(4)]
        wanted = values.view(sides)
        for side in sides:
            wanted = torch.tensordot(wanted, torch.tensor(sylvester(side), dtype=dtype), ([0], [0]))
        assert torch.equal(hadamard.transform(values.clone()), wanted.flatten()), power


@pytest.fixture
def coarse_matmuls():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_transform_ignores_a_lower_matmul_precision(coarse_matmuls):
    values = torch.randn(4096)
    wanted = hadamard.by_matmuls(values.double()).float()
    assert torch.equal(hadamard.by_matmuls(values), wanted)


def test_a_package_with_another_transform_is_not_used(monkeypatch):
    def normalised(values):
        return hadamard.by_matmuls(torch.from_numpy(values)).numpy() / math.sqrt(len(values))

    monkeypatch.setitem(sys.modules, "fht_cpu", SimpleNamespace(fht=normalised))
    assert hadamard.compiled.__wrapped__() is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "dim"), [(1, 1), (2, 1), (37, 5), (64, 64), (65, 65), (300, 16)])
def test_projection_is_its_matrix_and_backward_its_transpose(kernel, kind, size, dim):
    seed = 2**40 + size
    projection, matrix = KINDS[kind](size, dim, seed, CPU), explicit(kind, size, dim, seed)
    for dtype in (torch.float32, torch.float64):
        z, back = torch.randn(dim, dtype=dtype, requires_grad=True), torch.randn(size, dtype=dtype)
        kept = z.detach().clone(), back.clone()
        product = projection(z)
        product.backward(back)
        torch.testing.assert_close(product, matrix.to(dtype) @ z, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(z.grad, matrix.to(dtype).T @ back, rtol=1e-5, atol=1e-5)
        assert torch.equal(z, kept[0]) and torch.equal(back, kept[1])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_derivative(kernel, kind):
    projection = KINDS[kind](19, 6, 0, CPU)
    z = torch.randn(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(projection, z, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda z: projection(z).sin(), z)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        found = jacobian(projection)(z)
        torch.testing.assert_close(found, explicit(kind, 19, 6, 0), rtol=0, atol=1e-6)


def test_a_large_fastfood_is_small_and_its_columns_are_nearly_orthonormal(kernel):
    size, dim = 600_000, 400_000
    projection = Fastfood(size, dim, 0, CPU)
    held = [part for part in vars(projection).values() if isinstance(part, torch.Tensor)]
    assert sum(part.nbytes for part in held) < 28 * size
    units = [torch.zeros(dim).index_fill_(0, torch.tensor(at), 1) for at in (0, 1, 2**18, dim - 1)]
    columns = torch.stack([projection(unit) for unit in units])
    torch.testing.assert_close(columns @ columns.T, torch.eye(4), rtol=0, atol=0.01)
    z, back = torch.randn(dim).double(), torch.randn(size).double()
    torch.testing.assert_close(projection.project(z) @ back, z @ projection.adjoint(back))


@pytest.mark.parametrize(
    ("kind", "digest"), [("fastfood", "7190c6bc834dc18a"), ("dense", "e3a6513877db6868")]
)
def test_a_seed_gives_the_same_bits_for_ever(kind, digest):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    parts = vars(KINDS[kind](1000, 30, 7, CPU)).values()
    content = b"".join(part.numpy().tobytes() for part in parts if isinstance(part, torch.Tensor))
    assert hashlib.sha256(content).hexdigest()[:16] == digest
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_autocast_does_not_round_the_projection(kernel):
    z = torch.randn(40)
    for projection in (Fastfood(500, 40, 0, CPU), Dense(500, 40, 0, CPU)):
        with torch.autocast("cpu"):
            found = projection(z)
        assert torch.equal(found, projection(z))


def test_a_dense_matrix_that_cannot_fit_is_refused():
    with pytest.raises(
        UsageError, match=r'(?s)4,002,000 x 3,000,000 needs 44,725.8 GiB.*"fastfood"'
    ):
        gradwire.Subspace(nn.Linear(2000, 2000), 3_000_000, "dense")


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, used):
    for name, text in {
        "meminfo": "MemTotal: 900 kB\nMemAvailable:   800 kB\n",
        "self/cgroup": f"{line}\n",
        f"{folder}/{limit}": "500000\n",
        f"{folder}/memory.stat": f"file 7\n{used} 100000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(projections, "_PROC", tmp_path)
    monkeypatch.setattr(projections, "_CGROUPS", tmp_path)
    assert projections.free_bytes(CPU) == 400_000
    (tmp_path / folder / limit).write_text("max\n")
    assert projections.free_bytes(CPU) == 800 * 1024


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_has_the_same_projection(kind, coarse_matmuls):
    here, there = (KINDS[kind](5000, 70, 3, torch.device(name)) for name in ("cpu", "cuda"))
    z, back = torch.randn(70), torch.randn(5000)
    torch.testing.assert_close(there.project(z.cuda()).cpu(), here.project(z))
    torch.testing.assert_close(there.adjoint(back.cuda()).cpu(), here.adjoint(back))
