use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor};

use super::{log_sum_exp, rows, widen};
use crate::{LogProbs, Softening, Weight};

/// Rows whose logits exist at one time.
const CHUNK_ROWS: usize = 256;

/// See [`Kernels::log_probs`](crate::Kernels::log_probs).
pub fn log_probs<B: Backend>(
    hidden: Tensor<B, 2>,
    head: &Weight<B>,
    targets: Tensor<B, 1, Int>,
    softening: Softening,
    wants_gradient: bool,
) -> LogProbs<B> {
    let (count, dtype) = (hidden.dims()[0], hidden.dtype());
    let head = head.decode(dtype);
    let (mut values, mut best, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
    for start in (0..count).step_by(CHUNK_ROWS) {
        let chunk = start..count.min(start + CHUNK_ROWS);
        let targets = targets.clone().narrow(0, start, chunk.len());
        let capped = softening.capped(widen(rows(&hidden, chunk).matmul(head.clone().transpose())));
        let logits = capped.clone() / softening.temperature;
        let log_probs = logits.clone() - log_sum_exp(logits);
        values.push(log_probs.clone().gather(1, targets.clone().unsqueeze_dim(1)).squeeze_dim(1));
        best.push(log_probs.clone().max_dim(1).squeeze_dim(1));
        if wants_gradient {
            let own = capped.clone().gather(1, targets.clone().unsqueeze_dim(1));
            let target_row = softening.capped_backward(own, widen(head.clone().select(0, targets)));
            let weights = softening.capped_backward(capped, log_probs.exp());
            gradients
                .push((target_row - widen(weights.cast(dtype).matmul(head.clone()))) / softening.temperature);
        }
    }
    LogProbs {
        values: Tensor::cat(values, 0),
        best: Tensor::cat(best, 0),
        d_hidden: wants_gradient.then(|| Tensor::cat(gradients, 0)),
    }
}
