"""ONNX models and test folders as cases."""
