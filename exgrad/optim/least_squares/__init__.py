"""Nonlinear least squares, with the per-example gradients of the residuals as the Jacobian."""
