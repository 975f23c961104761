"""Model comparison, posterior predictive checks, prior sensitivity and parameter identifiability."""
