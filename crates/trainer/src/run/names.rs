//! What other programs call a run's metrics.

/// transformers' name in TensorBoard and in Weights & Biases for a key of `metrics.jsonl`.
pub(super) fn tag(name: &str) -> String {
    name.strip_prefix("eval_").map_or_else(|| format!("train/{name}"), |name| format!("eval/{name}"))
}
