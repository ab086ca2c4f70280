"""Array operations on images and masks, without file input or output."""
