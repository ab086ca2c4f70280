"""One reader for each source layout and label format."""
