"""The Gaussian tree model whose state is a trait and an optimum that may shift on any branch."""
