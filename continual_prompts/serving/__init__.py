"""Using a trained model outside `predict`: ONNX files and Grad-CAM."""
