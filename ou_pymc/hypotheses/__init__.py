"""The public hypotheses: their arguments and docstrings."""
