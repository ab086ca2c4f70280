"""Logistic regression for a rare class and many more features than examples."""

import numpy as np

from overflight.core.arrays import Array

_INVERSE_REGULARISATION = 10
"""scikit-learn's C, times the number of features."""


def fit_logistic_regression(features: Array, labels: Array) -> tuple[Array, float]:
    """Fit boolean `labels` to `features`, (samples, features), with balanced class weights.

    Return the weights and the bias for unstandardised features.
    """
    from sklearn.linear_model import LogisticRegression  # Lazy: it takes a second, and only flood models use it.

    mean, std = features.mean(axis=0), features.std(axis=0)
    scale = std + 0.1 * np.median(std) + 1e-6
    model = LogisticRegression(C=_INVERSE_REGULARISATION / features.shape[1], class_weight="balanced", max_iter=500)
    weights = model.fit((features - mean) / scale, labels).coef_[0] / scale
    return weights, float(model.intercept_[0] - weights @ mean)
