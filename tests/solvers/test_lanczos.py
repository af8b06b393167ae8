import pytest
import torch
from torch.testing import assert_close

from exgrad import ConvergenceWarning, ExgradError
from exgrad.solvers.lanczos import (
    Limits,
    extreme_eigenpairs,
    largest_eigenpairs,
    largest_eigenvalues,
    quadrature,
    spectral_norms,
)
from exgrad.solvers.operators import Operators

pytestmark = pytest.mark.filterwarnings("error::exgrad.ConvergenceWarning")
MEMORY = pytest.mark.parametrize("max_bytes", [2**30, 0], ids=["roomy", "restarting"])


def with_spectra(spectra):
    generator = torch.Generator().manual_seed(1)
    count, size = spectra.shape
    rotations, _ = torch.linalg.qr(torch.randn(count, size, size, generator=generator, dtype=torch.float64))
    return rotations * spectra.double()[:, None] @ rotations.mT


def dense(matrices):
    return Operators(lambda v: (matrices @ v[..., None])[..., 0], *matrices.shape[:2], matrices.dtype)


def diagonal(entries):
    return Operators(lambda v: entries * v, 1, len(entries), entries.dtype)


def awkward_spectra(size=40):
    ramp = torch.linspace(0, 1, size, dtype=torch.float64)
    spectra = torch.zeros(9, size, dtype=torch.float64)
    spectra[1] = 3
    spectra[2, 0] = -2
    spectra[3] = ramp * 2 - 1
    spectra[4] = -1 - ramp
    spectra[5] = torch.cat([torch.tensor([5, 5, 5, 4, 4]), ramp[5:]])
    spectra[6] = torch.cat([torch.ones(1), -1.001 * ramp[1:]])
    spectra[7, :3] = torch.tensor([2, 2, -7])
    spectra[8] = 0.5 ** torch.arange(size)
    return spectra


@MEMORY
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-4)])
def test_awkward_spectra_in_one_batch(dtype, error, max_bytes):
    spectra, limits = awkward_spectra(), Limits(max_bytes=max_bytes)
    operators = dense(with_spectra(spectra).to(dtype))
    ordered = spectra.sort(descending=True).values.to(dtype)
    assert_close(spectral_norms(operators, limits), ordered.abs().amax(1), rtol=error, atol=0)
    assert_close(largest_eigenvalues(operators, 4, limits), ordered[:, :4], rtol=0, atol=error)


@MEMORY
def test_eigenvectors(max_bytes):
    spectra, limits = awkward_spectra()[:8], Limits(max_bytes=max_bytes)
    matrices = with_spectra(spectra)
    top, ends = largest_eigenpairs(dense(matrices), 3, limits), extreme_eigenpairs(dense(matrices), limits)
    for values, vectors in (top, ends):
        assert_close(vectors @ matrices, values[..., None] * vectors, rtol=0, atol=1e-6)
    assert_close(top.vectors @ top.vectors.mT, torch.eye(3).double().expand(8, 3, 3))
    assert_close(ends.values, torch.stack([spectra.amax(1), spectra.amin(1)], 1))


@pytest.mark.parametrize("size", [1, 2, 3, 13])
@MEMORY
def test_every_k_up_to_the_size(size, max_bytes):
    spectra = torch.stack([torch.arange(size, 0, -1) - 12.5, torch.zeros(size), torch.ones(size)]).double()
    operators = dense(with_spectra(spectra))
    assert_close(spectral_norms(operators), spectra.abs().amax(1))
    for k in range(1, size + 1):
        assert_close(largest_eigenvalues(operators, k, Limits(max_bytes=max_bytes)), spectra[:, :k])


def test_small_eigenvalue_beside_a_huge_null_space_is_found():
    entries = torch.zeros(200_000)
    entries[:4] = torch.tensor([-1, -0.7, -0.4, 0.004])
    assert largest_eigenvalues(diagonal(entries)).item() == pytest.approx(0.004, abs=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_out_of_range(scale):
    assert spectral_norms(diagonal(torch.linspace(-2, 1, 30) * scale)).item() / scale == pytest.approx(2)


def test_half_precision_and_autocast():
    entries = torch.linspace(0, 1, 50) ** 8
    assert spectral_norms(diagonal(entries.bfloat16())).item() == pytest.approx(1, abs=1e-2)
    with torch.autocast("cpu"):
        assert spectral_norms(diagonal(entries), Limits(max_bytes=0)).item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_broken_operator_stays_in_its_row(poison):
    matrices = with_spectra(awkward_spectra()[[5, 3, 7]])
    matrices[1, 0, 0] = poison
    assert_close(spectral_norms(dense(matrices)), torch.tensor([5, torch.nan, 7]).double(), equal_nan=True)
    nodes, _ = quadrature(dense(matrices), torch.ones(3, 40), 5, max_bytes=2**20)
    assert nodes.isnan().any(1).tolist() == [False, True, False]


def test_basis_keeps_to_max_bytes(monkeypatch):
    sizes, allocate = [], Operators.empty_basis
    monkeypatch.setattr(Operators, "empty_basis", lambda self, n: sizes.append(n) or allocate(self, n))
    top = largest_eigenvalues(diagonal(torch.linspace(0, 1, 300).double()), 1, Limits(max_bytes=12 * 300 * 8))
    assert sizes == [9]  # and three for the product
    assert top.item() == pytest.approx(1, abs=1e-9)


def test_seeded_apart_from_the_global_state():
    operators, before = diagonal(torch.linspace(0, 1, 99)), torch.get_rng_state()
    first, again, other = (largest_eigenpairs(operators, 1, Limits(seed=seed)).vectors for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="After 3 products.*max_steps"):
        top = largest_eigenvalues(diagonal(torch.linspace(0, 1, 99)), 1, Limits(max_steps=3))
    assert 0.5 < top.item() < 1


def test_bad_arguments():
    for k in (0, 4):
        with pytest.raises(ExgradError, match="from 1 to 3"):
            largest_eigenvalues(diagonal(torch.ones(3)), k)
    for name in ("rtol", "max_steps"):
        with pytest.raises(ExgradError, match=name):
            Limits(**{name: 0})


@MEMORY
@pytest.mark.parametrize("steps", [1, 4, 60])
def test_quadrature_matches_moments(steps, max_bytes):
    matrices = with_spectra(awkward_spectra() / 7)
    starts = torch.randn(9, 40, generator=torch.Generator().manual_seed(0)).double()
    nodes, weights = quadrature(dense(matrices), starts, steps, max_bytes=max_bytes)
    for degree in range(min(2 * steps, 12)):
        moments = torch.einsum("bi,bij,bj->b", starts, matrices.matrix_power(degree), starts)
        assert_close((weights * nodes**degree).sum(1), moments / starts.square().sum(1), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-4)])
@pytest.mark.parametrize("guessed", [False, True])
def test_the_largest_pair_from_two_stored_vectors(monkeypatch, dtype, error, guessed):
    sizes, allocate = [], Operators.empty_basis
    monkeypatch.setattr(Operators, "empty_basis", lambda self, n: sizes.append(n) or allocate(self, n))
    spectra = awkward_spectra().to(dtype)
    matrices = with_spectra(spectra).to(dtype)
    start = torch.ones(9, 1, 40) if guessed else None
    values, vectors = largest_eigenpairs(dense(matrices), 1, Limits(max_bytes=0), start)
    assert sizes == [2]
    assert_close(values[:, 0], spectra.amax(1), rtol=0, atol=error)
    assert_close(vectors @ matrices, values[..., None] * vectors, rtol=0, atol=20 * error)
    assert_close(vectors.norm(dim=2), torch.ones_like(values))


def test_an_iteration_that_cannot_fit_takes_no_product():
    with pytest.raises(ExgradError, match="5 vectors of 10,000,000,000,000 entries"):
        largest_eigenvalues(Operators(None, 1, 10**13, torch.float32))
