"""Imports ONNX models into tapes."""
