"""Running a written model. Nothing here imports onnx or the builder."""
