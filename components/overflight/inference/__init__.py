"""Inference: sliding windows, test-time augmentation (TTA), ensemble fusion and ONNX Runtime models."""
