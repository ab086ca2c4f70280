"""Prediction rasters, and their windowed conversion to polygons and road centre lines."""
