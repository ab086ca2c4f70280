"""Selection of fusion and repair settings, and fitting and scoring of the mask analysis thresholds."""
