"""What a model has learned, and the edits that can be made to it."""
