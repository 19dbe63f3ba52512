"""The one Accelerate loop, and evaluation."""
