"""Models, and the tensors that they take and give. Nothing here imports PyTorch or ONNX."""
