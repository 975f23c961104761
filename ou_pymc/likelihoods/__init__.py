"""Likelihoods: the Gaussian Markov model of the traits on the tree, given any latent variables."""
