"""Matrices in, numbers out: eigenvalues, and the noise gain at any scale."""
