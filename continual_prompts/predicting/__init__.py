"""From pixel values to logits, in one state of a model."""
