"""Folders, lists and data sets of images, made into batches."""
