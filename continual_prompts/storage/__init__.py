"""Saved models: their files, their model card, and the Hub."""
