//! Fine-tuning losses on per-token log-probabilities.
//!
//! An [`Objective`] gets plain numbers and returns a loss with its gradient for them, so your own
//! needs no tensors:
//!
//! ```
//! use objectives::{Loss, Objective};
//!
//! /// Cross-entropy in which every sequence counts the same, however long it is.
//! struct PerSequence;
//!
//! impl Objective for PerSequence {
//!     fn loss(&self, log_probs: &[&[f32]]) -> Loss {
//!         let mean = |sequence: &&[f32]| f64::from(sequence.iter().sum::<f32>()) / sequence.len() as f64;
//!         let of_tokens = |sequence: &&[f32]| vec![-1.0 / sequence.len() as f32; sequence.len()];
//!         let gradient = log_probs.iter().flat_map(of_tokens).collect();
//!         Loss::new(-log_probs.iter().map(mean).sum::<f64>(), log_probs.len() as f64, gradient)
//!     }
//! }
//!
//! let loss = PerSequence.loss(&[&[-1.0], &[-2.0, -4.0]]);
//! assert_eq!(loss.sum / loss.count, 2.0);
//! ```
//!
//! The feature `burn` adds the module `tensors`. It has every loss on burn's tensors, and makes an
//! [`Objective`] of a loss that is written on them.

#![forbid(unsafe_code)]

mod advantage;
mod dpo;
mod grpo;
mod kto;
mod logistic;
mod loss;
mod orpo;
pub mod rewards;
mod rloo;
mod sft;
#[cfg(feature = "burn")]
pub mod tensors;

pub use advantage::{RewardScale, advantages, leave_one_out_advantages, mean_and_deviation};
pub use dpo::{Dpo, DpoLoss};
pub use grpo::{Grpo, GrpoLoss, Scored};
pub use kto::{Kto, KtoBatch, Labelled};
pub use loss::{Loss, Metrics, Objective, total_log_prob};
pub use orpo::Orpo;
pub use rloo::Rloo;
pub use sft::CrossEntropy;
