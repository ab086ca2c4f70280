"""Segmentation networks and their export."""
