//! Fine-tuning losses on per-token log-probabilities.
