"""File input and output: images, masks, rasters and vector layers."""
