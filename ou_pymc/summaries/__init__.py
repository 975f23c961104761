"""What a model reports: derived quantities, identifiability and descriptions."""
