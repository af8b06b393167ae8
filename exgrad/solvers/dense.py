"""Dense linear algebra for the matrix preconditioners."""

import torch
from torch import Tensor


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, never negative, and eigenvectors of a positive semi-definite matrix."""
    try:
        values, vectors = torch.linalg.eigh(matrix)
        if vectors.sum().isfinite():
            return values.clamp_(min=0), vectors
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        pass
    # The solver can fail on many repeated zero eigenvalues, which a shift and more precision cure.
    precise = matrix.double()
    shift = precise.diagonal().mean()
    values, vectors = torch.linalg.eigh(precise + shift * torch.eye(len(matrix), device=matrix.device))
    return (values - shift).clamp_(min=0).to(matrix.dtype), vectors.to(matrix.dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.ndim else 1, tensor.shape[1:].numel())


def diagonal(side: Tensor) -> Tensor:
    """A side is a matrix, or only its diagonal."""
    return side.diagonal() if side.ndim == 2 else side
