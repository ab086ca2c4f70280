"""Crop sampling, losses and the training loop."""
