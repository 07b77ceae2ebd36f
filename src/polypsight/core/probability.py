"""Conversions between probabilities and logits, in which shifts and means are computed."""

import math

_EPSILON = 1e-4


def logit(probability: float) -> float:
    """Return ln(p / (1 - p)), with p clipped so that the result is finite for 0 and 1."""
    probability = min(max(probability, _EPSILON), 1 - _EPSILON)
    return math.log(probability / (1 - probability))


def sigmoid(logit_value: float) -> float:
    """Return the probability for `logit_value`."""
    return (1 + math.tanh(logit_value / 2)) / 2


def shift_logit(probability: float, offset: float) -> float:
    """Return `probability` after adding `offset` to its logit."""
    return sigmoid(logit(probability) + offset)


def compute_neg_log_complement(probability: float) -> float:
    """Return -ln(1 - p), which approaches the logit near p = 1, and 0 near p = 0."""
    return -math.log(max(1 - probability, _EPSILON))
