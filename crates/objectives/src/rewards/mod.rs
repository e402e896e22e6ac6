//! Scores for sampled completions.
//!
//! ```
//! use objectives::rewards::{Attempt, BuiltIn, Reward};
//!
//! let row = serde_json::json!({"answer": "So she has 1,250 in all. #### 1,250"});
//! let attempt = Attempt::new("How many?", "I make it 1250.", row.as_object().unwrap());
//! assert_eq!("numeric".parse::<BuiltIn>()?.score(&[attempt])?, [1.0]);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```

mod built_in;
mod numeric;
mod text;
mod value;

use serde_json::{Map, Value};

pub use built_in::{BuiltIn, REFERENCE_COLUMNS, reference};

/// Why a reward could not be given.
pub type RewardError = Box<dyn std::error::Error + Send + Sync>;

/// One completion of one prompt.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// The prompt as the model saw it, through its chat template.
    pub prompt: &'a str,
    /// What the model wrote, without special tokens. With tools, its last turn without any calls.
    pub completion: &'a str,
    /// The other columns of the prompt's row.
    pub columns: &'a Map<String, Value>,
    /// The completion's length in tokens, as a share of the longest allowed.
    pub length_share: f64,
}

impl<'a> Attempt<'a> {
    /// An attempt that was in no danger of being cut off.
    pub fn new(prompt: &'a str, completion: &'a str, columns: &'a Map<String, Value>) -> Self {
        Self { prompt, completion, columns, length_share: 0.0 }
    }
}

/// A way of scoring completions. Higher is better, and only differences within a group matter.
pub trait Reward {
    /// What it is logged as: `rewards/NAME/mean`.
    fn name(&self) -> String;

    /// A finite score for each attempt.
    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>, RewardError>;

    /// Refuses a row that it could not score. Every row is checked before training starts.
    fn check_row(&self, _columns: &Map<String, Value>) -> Result<(), RewardError> {
        Ok(())
    }
}
