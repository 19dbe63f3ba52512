"""Class statistics, and the classifiers made from them. Plain tensors in, plain tensors out."""
