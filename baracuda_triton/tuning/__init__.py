"""Measuring configurations on a GPU, and keeping the winners for later processes."""
