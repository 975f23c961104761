"""Latent components: discrete variables on the tree that a Gibbs sampler updates."""
