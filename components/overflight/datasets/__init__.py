"""The on-disk format of a labelled dataset, its validation, and its preparation for training."""
