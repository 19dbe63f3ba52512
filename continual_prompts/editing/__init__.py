"""Changing what a model knows with no training. Each edit returns a new state."""
