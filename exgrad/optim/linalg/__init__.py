"""The linear algebra of the matrix methods: damped systems, Kronecker factors, and their rounding error."""
