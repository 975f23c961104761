"""Parameter sets: the maps between unconstrained coordinates, named draws and the kernels' parameter vector."""
