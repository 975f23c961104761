"""The Gaussian tree model whose state is a single trait."""
