"""Carrying what models know into other features: those of a combined model, or of another base."""
