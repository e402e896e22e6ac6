//! The losses on burn's tensors, and losses written on tensors as objectives.
//!
//! ```
//! use burn::backend::Autodiff;
//! use burn::tensor::Tensor;
//! use objectives::CrossEntropy;
//! use objectives::tensors::LogProbs;
//! # type B = Autodiff<burn_ndarray::NdArray>;
//!
//! let device = Default::default();
//! let values = Tensor::<B, 2>::from_floats([[-1.0, -3.0, -9.0]], &device).require_grad();
//! let mask = Tensor::from_data([[true, true, false]], &device);
//! let loss = LogProbs::new(values.clone(), mask).loss(&CrossEntropy).mean;
//!
//! let gradient = values.grad(&loss.backward()).unwrap().into_data();
//! assert_eq!(gradient.as_slice::<f32>().unwrap(), [-0.5, -0.5, 0.0]);
//! assert_eq!(loss.into_scalar(), 2.0);
//! ```
//!
//! Each loss has one definition, its [`Objective`]. That gets the log-probabilities from the device, one number
//! a token, and its gradient goes on the tape. So a call waits for the device, and gives first derivatives only.

use std::marker::PhantomData;

use burn::tensor::activation::log_softmax;
use burn::tensor::backend::{AutodiffBackend, Backend};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};

use crate::{Dpo, Loss, Metrics, Objective, total_log_prob};

/// The log-probabilities of a padded batch's tokens.
#[derive(Debug, Clone)]
pub struct LogProbs<B: Backend> {
    values: Tensor<B, 2>,
    mask: Tensor<B, 2, Bool>,
}

/// A batch's loss.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TensorLoss<B: Backend> {
    /// `[1]`: the loss to call `backward` on.
    pub mean: Tensor<B, 1>,
    /// The [`Loss::count`] that it is a mean over, for weighting the micro-batches of a step.
    pub count: f64,
    /// What else to log, under TRL's names.
    pub metrics: Metrics,
}

impl<B: Backend> LogProbs<B> {
    /// Both are `[sequences, tokens]`. `mask` is true for the tokens in the loss, and the others may hold anything.
    ///
    /// # Panics
    ///
    /// If their shapes differ.
    pub fn new(values: Tensor<B, 2>, mask: Tensor<B, 2, Bool>) -> Self {
        assert_eq!(values.dims(), mask.dims(), "the mask's shape");
        Self { values: values.mask_fill(mask.clone().bool_not(), 0.0), mask }
    }

    /// Takes each target's log-probability from `logits`, `[sequences, tokens, vocabulary]`. The logits at
    /// a place predict the target at that place: shift them first. A target outside the mask may be -100.
    pub fn from_logits(logits: Tensor<B, 3>, targets: Tensor<B, 2, Int>, mask: Tensor<B, 2, Bool>) -> Self {
        let targets = targets.mask_fill(mask.clone().bool_not(), 0).unsqueeze_dim(2);
        let logits = if logits.dtype().size() < 4 { logits.cast(DType::F32) } else { logits };
        Self::new(log_softmax(logits, 2).gather(2, targets).squeeze_dim(2), mask)
    }

    /// `[sequences, tokens]`, with zeros outside the mask.
    pub fn values(&self) -> Tensor<B, 2> {
        self.values.clone()
    }

    /// `[sequences, tokens]`.
    pub fn mask(&self) -> Tensor<B, 2, Bool> {
        self.mask.clone()
    }

    /// Each sequence's values within the mask, as [`Scored`](crate::Scored) takes them.
    pub fn to_sequences(&self) -> Vec<Vec<f32>> {
        self.read().0
    }

    /// Any objective's loss on this batch: [`CrossEntropy`](crate::CrossEntropy), what
    /// [`Grpo::over`](crate::Grpo::over) or [`Dpo::against`] returns, or your own.
    ///
    /// # Panics
    ///
    /// Where the objective does, or if its gradient does not have a value for each token in the mask.
    pub fn loss(&self, objective: &(impl Objective + ?Sized)) -> TensorLoss<B> {
        let (sequences, mask) = self.read();
        let Loss { sum, count, gradient, metrics } =
            objective.loss(&sequences.iter().map(Vec::as_slice).collect::<Vec<_>>());
        assert_eq!(
            gradient.len(),
            sequences.iter().map(Vec::len).sum::<usize>(),
            "a gradient for each token"
        );
        let (divisor, mut padded) = (if count > 0.0 { count } else { 1.0 }, vec![0.0; mask.len()]);
        for ((padded, _), own) in padded.iter_mut().zip(mask).filter(|(_, is_in)| *is_in).zip(gradient) {
            *padded = f64::from(own) / divisor;
        }
        let values = self.values();
        let gradient =
            Tensor::from_data(TensorData::new(padded, values.dims()), (&values.device(), values.dtype()));
        // This is zero, and its gradient is the objective's.
        let linear = ((values.clone() - values.detach()) * gradient).sum();
        TensorLoss { mean: linear + sum / divisor, count, metrics }
    }

    /// The sequences, and the mask in row-major order.
    fn read(&self) -> (Vec<Vec<f32>>, Vec<bool>) {
        let [count, width] = self.values.dims();
        let values: Vec<f32> = self.values.to_data().iter().collect();
        let mask: Vec<bool> = self.mask.to_data().iter().collect();
        let sequence =
            |row| (row * width..(row + 1) * width).filter(|at| mask[*at]).map(|at| values[at]).collect();
        ((0..count).map(sequence).collect(), mask)
    }

    /// Each sequence of `first`, followed by that of `second`.
    fn interleave(first: &Self, second: &Self) -> Self {
        let ([count, width], [other_count, other_width]) = (first.values.dims(), second.values.dims());
        assert_eq!(count, other_count, "a rejected answer for each chosen one");
        // Side by side, twice over: each copy's mask keeps one side.
        let values = Tensor::cat(vec![first.values(), second.values()], 1);
        let neither = |side: &Self| side.mask().bool_and(side.mask().bool_not());
        let masks = [[first.mask(), neither(second)], [neither(first), second.mask()]];
        let masks = masks.map(|sides| Tensor::cat(sides.into(), 1));
        let shape = [2 * count, width + other_width];
        Self::new(Tensor::cat(vec![values; 2], 1).reshape(shape), Tensor::cat(masks.into(), 1).reshape(shape))
    }
}

impl Dpo {
    /// The mean loss over a batch of pairs. Each argument has the chosen answers and then the rejected ones,
    /// which may be padded to different widths. `reference` gets no gradient.
    ///
    /// # Panics
    ///
    /// If the four batches differ in their number of sequences.
    pub fn tensor_loss<B: Backend>(
        self,
        [chosen, rejected]: &[LogProbs<B>; 2],
        reference: &[LogProbs<impl Backend>; 2],
    ) -> TensorLoss<B> {
        let sequences = LogProbs::interleave(&reference[0], &reference[1]).to_sequences();
        let totals: Vec<f64> = sequences.iter().map(|sequence| total_log_prob(sequence)).collect();
        LogProbs::interleave(chosen, rejected).loss(&self.against(totals.as_chunks().0))
    }
}

/// An [`Objective`] that is written on tensors. `Autodiff` finds its gradient.
///
/// ```
/// use objectives::Objective;
/// use objectives::tensors::{LogProbs, TensorObjective};
/// # type B = burn::backend::Autodiff<burn_ndarray::NdArray>;
///
/// let squared = TensorObjective::new(Default::default(), |batch: LogProbs<B>| {
///     let totals = batch.values().sum_dim(1);
///     (totals.clone().square().sum(), totals.dims()[0] as f64)
/// });
/// assert_eq!(squared.loss(&[&[-1.0], &[-1.0, -2.0]]).gradient, [-2.0, -6.0, -6.0]);
/// ```
pub struct TensorObjective<B: Backend, F> {
    device: B::Device,
    loss: F,
    backend: PhantomData<B>,
}

impl<B: AutodiffBackend, F: Fn(LogProbs<B>) -> (Tensor<B, 1>, f64)> TensorObjective<B, F> {
    /// `loss` gets a batch on `device`, padded on the right. It returns the [`Loss::sum`], which must be
    /// computed from the batch's values, and the [`Loss::count`].
    pub fn new(device: B::Device, loss: F) -> Self {
        Self { device, loss, backend: PhantomData }
    }
}

impl<B: AutodiffBackend, F: Fn(LogProbs<B>) -> (Tensor<B, 1>, f64)> Objective for TensorObjective<B, F> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let width = log_probs.iter().map(|sequence| sequence.len()).fold(1, usize::max);
        let places = || log_probs.iter().flat_map(|sequence| (0..width).map(|token| sequence.get(token)));
        let shape = [log_probs.len(), width];
        let values = TensorData::new(places().map(|value| value.copied().unwrap_or(0.0)).collect(), shape);
        let mask = TensorData::new(places().map(|value| value.is_some()).collect(), shape);
        let values = Tensor::<B, 2>::from_data(values, &self.device).require_grad();

        let (sum, count) = (self.loss)(LogProbs::new(values.clone(), Tensor::from_data(mask, &self.device)));
        let padded = values.grad(&sum.backward()).expect("the loss is computed from the values").into_data();
        let gradient = places().zip(padded.iter()).filter_map(|(value, own)| value.map(|_| own)).collect();
        Loss::new(sum.into_data().iter::<f64>().sum(), count, gradient)
    }
}
