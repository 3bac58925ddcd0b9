"""Run models on the CPU in ONNX Runtime."""
