"""OLMo's filter for sequences that repeat themselves, which are known to cause spikes in the loss."""

import numpy as np


def is_repetitive(tokens: np.ndarray, min_period: int = 1, max_period: int = 13, max_count: int = 32) -> bool:
    """Whether a pattern of one of these lengths occurs `max_count` whole times back to back."""
    times = max(max_count, 3)  # OLMo never sees fewer than three.
    return any(
        b"\1" * (period * (times - 1)) in (tokens[period:] == tokens[:-period]).tobytes()
        for period in range(min_period, max_period + 1)
    )
