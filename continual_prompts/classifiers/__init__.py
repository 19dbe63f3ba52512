"""Classifiers that are solved from class statistics. They are given features, and know nothing of images or methods."""
