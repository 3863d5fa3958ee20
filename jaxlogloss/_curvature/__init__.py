"""Hessian operators and their spectra."""
