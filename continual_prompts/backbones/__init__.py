"""The frozen base model. No other package knows transformers' internals."""
