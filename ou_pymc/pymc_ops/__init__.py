"""PyTensor Ops, PyMC distributions and the step method, on top of the kernels."""
