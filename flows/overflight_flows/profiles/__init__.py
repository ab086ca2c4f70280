"""The initial settings of a newly imported dataset."""
