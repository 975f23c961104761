"""`Model`, which composes the components, and the operations on it."""
