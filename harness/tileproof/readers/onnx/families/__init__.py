"""The handlers of ONNX's operators, a module for each family or group of them."""
