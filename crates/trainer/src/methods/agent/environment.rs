//! What a Rust program gives GRPO to act in.

use chat_data::ToolCall;
use serde_json::{Map, Value};

/// Why a tool or an environment failed.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

/// The tools that one completion may call, and the state that they share.
///
/// Give [`Run::with_environment`](crate::Run::with_environment) a function that makes one. A run makes as many as a
/// step has completions, and resets them for each step. Its methods run on the thread that samples, with no limit
/// on their time.
///
/// ```
/// use trainer::chat_data::ToolCall;
/// use trainer::serde_json::{Map, Value, json};
/// use trainer::{Environment, ToolError};
///
/// /// The model must count up to the row's `goal`.
/// #[derive(Default)]
/// struct Counter {
///     left: i64,
/// }
///
/// impl Environment for Counter {
///     fn tools(&self) -> Vec<Value> {
///         let parameters = json!({"type": "object", "properties": {"step": {"type": "integer"}}});
///         vec![json!({"name": "count", "description": "Counts on.", "parameters": parameters})]
///     }
///
///     fn reset(&mut self, row: &Map<String, Value>, _seed: u64) -> Result<Option<String>, ToolError> {
///         self.left = row.get("goal").and_then(Value::as_i64).ok_or("the row has no goal")?;
///         Ok(Some(format!(" Count to {}.", self.left)))
///     }
///
///     fn call(&mut self, call: &ToolCall) -> Result<String, ToolError> {
///         self.left -= call.arguments.get("step").and_then(Value::as_i64).ok_or("give a whole `step`")?;
///         Ok(format!("{} to go", self.left))
///     }
///
///     fn reward(&mut self) -> Option<f64> {
///         Some(f64::from(self.left == 0))
///     }
/// }
/// ```
pub trait Environment {
    /// Each tool's `name`, `description` and `parameters`, which is a JSON schema.
    fn tools(&self) -> Vec<Value>;

    /// Begins a completion for a row with these columns. What it returns is added to the prompt's last turn. A
    /// resumed run repeats an unbroken one if all randomness comes from `seed`. An error stops the run.
    fn reset(&mut self, _row: &Map<String, Value>, _seed: u64) -> Result<Option<String>, ToolError> {
        Ok(None)
    }

    /// Runs one of the tools, with whatever arguments the model wrote. An error goes back to the model as text.
    fn call(&mut self, call: &ToolCall) -> Result<String, ToolError>;

    /// The finished completion's reward, beside the run's others. It is logged as `rewards/environment/mean`.
    fn reward(&mut self) -> Option<f64> {
        None
    }
}

/// Makes an environment.
pub(crate) type EnvironmentFactory<'a> = Box<dyn FnMut() -> Box<dyn Environment + 'a> + 'a>;
