use burn::tensor::{DType, Tensor};

use super::{rows, widen};
use crate::{Divergence, Divergences, Kernels, Logits, Part, Projection, Softening, Weight, indices};

/// The logits' gradient goes into its product times this, or f16 would round the many small ones to zero.
const GAIN: f32 = 256.0;

/// See [`Kernels::divergence`]. GPUs run this, so its products and sums are the backend's own.
pub fn divergence<B: Kernels>(
    student: &Logits<B>,
    teacher: &Logits<B>,
    Divergence { beta, temperature }: Divergence,
    gradient_tokens: Option<&[u32]>,
) -> Divergences<B> {
    let ([count, vocabulary], dtype) = (student.shape_with(teacher), student.hidden.dtype());
    let [own, other] =
        [student, teacher].map(|side| rows(&side.head.decode(side.hidden.dtype()), 0..vocabulary));
    let (mut values, mut d_hidden, mut d_named) = (Vec::new(), Vec::new(), Vec::new());
    let softening = |side: &Logits<B>| Softening { temperature, cap: side.cap };
    let height = Divergence::chunk_rows(vocabulary);
    for start in (0..count).step_by(height) {
        let [capped, taught] = [(student, &own), (teacher, &other)].map(|(side, head)| {
            let head = Projection::new(vec![Part::new(Weight::Dense(head.clone()), None)], None);
            let logits = B::project(rows(&side.hidden, start..count.min(start + height)), &head).output;
            softening(side).capped(widen(logits))
        });
        let [log_q, log_p] = [capped.clone(), taught].map(|logits| log_softmax(logits / temperature));
        let (value, d_capped) = of_log_probs(log_q, log_p, beta);
        values.push(value.squeeze_dim(1));
        let Some(tokens) = gradient_tokens else { continue };
        let d_logits = softening(student).capped_backward(capped, d_capped);
        if !tokens.is_empty() {
            // A token that only the student has takes no part, and so has no gradient.
            let padding = Tensor::zeros([d_logits.dims()[0], 1], (&d_logits.device(), DType::F32));
            let places: Vec<u32> = tokens.iter().map(|token| (vocabulary as u32).min(*token)).collect();
            let padded = Tensor::cat(vec![d_logits.clone(), padding], 1);
            d_named.push(padded.select(1, indices(&places, &d_logits.device())) / temperature);
        }
        d_hidden.push(widen(B::multiply((d_logits * GAIN).cast(dtype), own.clone())) / (GAIN * temperature));
    }
    let [d_hidden, d_logits] = [d_hidden, d_named].map(|all| (!all.is_empty()).then(|| Tensor::cat(all, 0)));
    Divergences { values: Tensor::cat(values, 0), d_hidden, d_logits }
}

fn log_softmax<B: Kernels>(logits: Tensor<B, 2>) -> Tensor<B, 2> {
    let lowered = logits.clone() - logits.max_dim(1);
    lowered.clone() - B::sum_along(lowered.exp(), 1).log()
}

/// Each row's divergence as a column, and its gradient for the student's logits.
fn of_log_probs<B: Kernels>(
    log_q: Tensor<B, 2>,
    log_p: Tensor<B, 2>,
    beta: f32,
) -> (Tensor<B, 2>, Tensor<B, 2>) {
    let kl = |from: &Tensor<B, 2>, to: &Tensor<B, 2>| {
        B::sum_along(from.clone().exp() * (from.clone() - to.clone()), 1)
    };
    if beta == 0.0 {
        return (kl(&log_p, &log_q), log_q.exp() - log_p.exp());
    }
    let student_kl = |to: &Tensor<B, 2>| {
        let value = kl(&log_q, to);
        (value.clone(), log_q.clone().exp() * (log_q.clone() - to.clone() - value))
    };
    if beta == 1.0 {
        return student_kl(&log_p);
    }
    let (own, other) = (log_q.clone() + (1.0 - beta).ln(), log_p.clone() + beta.ln());
    let log_m = own.clone().max_pair(other.clone()) + (own - other).abs().neg().exp().log1p();
    // What the two terms pass to the student through the mixture cancels.
    let (value, d_logits) = student_kl(&log_m);
    (kl(&log_p, &log_m) * beta + value * (1.0 - beta), d_logits * (1.0 - beta))
}
