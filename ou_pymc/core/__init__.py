"""The plain values that the layers above exchange: specs, draws, findings and settings."""
