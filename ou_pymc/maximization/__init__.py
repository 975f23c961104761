"""Maximum likelihood estimation."""
