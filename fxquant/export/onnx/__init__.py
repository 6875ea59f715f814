"""What all readers of ONNX share."""
