"""Using a trained model outside `predict`: the pipeline, ONNX files and Grad-CAM."""
