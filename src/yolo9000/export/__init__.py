"""Writing a model as a graph: ONNX, SavedModel endpoints, the YOLO output and int8."""
