"""Building and editing ONNX graphs."""
