"""Unlabelled images: which are known, which form new classes, and which to label."""
