"""How sharp a model's loss is over a data set, and whether SGD can stay there. `Monitor` watches a training run.

Every other measure takes ``(model, data)``, streams the data in eval mode, and shares these keywords:

- ``loss(outputs, targets)`` gives one number per example; the default is cross-entropy.
- ``layers`` keeps to the block of these modules, classes of modules, parameters or names.
- ``chunk_size`` is the number of examples per pass through the model. It changes memory, not the result.
- ``seed`` fixes the random vectors, ``progress`` shows a bar, and ``group`` spreads the data over ranks.

The eigenvalues are iterated until their error is within ``rtol`` of the matrix's norm (by default 1e-7 in
float64 and 1e-4 in float32), or else warn after ``max_steps`` products. ``max_bytes`` caps stored vectors.
"""

from exgrad.sharpness.diagonals import HessianTrace, diagonal, hessian_trace
from exgrad.sharpness.linear_stability import Stability, stability
from exgrad.sharpness.monitor import Monitor
from exgrad.sharpness.noise import gradient_noise_scale
from exgrad.sharpness.rise import worst_case_rise
from exgrad.sharpness.spectrum import SpectralDensity, non_uniformity, spectral_density, top_eigenvalue

__all__ = [
    "HessianTrace",
    "Monitor",
    "SpectralDensity",
    "Stability",
    "diagonal",
    "gradient_noise_scale",
    "hessian_trace",
    "non_uniformity",
    "spectral_density",
    "stability",
    "top_eigenvalue",
    "worst_case_rise",
]
