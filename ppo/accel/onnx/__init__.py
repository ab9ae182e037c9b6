"""Any policy's acting step as an ONNX graph, which workers run without torch."""
