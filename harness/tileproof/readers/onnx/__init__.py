"""Reading ONNX models and test folders into cases."""
