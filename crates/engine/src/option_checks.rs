//! Refusing an option's value, in the same words wherever it is done.

use std::fmt::Display;

use crate::{Error, Result};

/// Refuses an option's value unless it `is_allowed`.
pub fn require(is_allowed: bool, option: &'static str, value: impl Display, allowed: &str) -> Result<()> {
    let refusal = || Error::Option { option, cause: format!("{value} is not allowed; it must be {allowed}") };
    is_allowed.then_some(()).ok_or_else(refusal)
}

/// Refuses a value that is negative, or too large for an f32.
pub fn require_not_negative(option: &'static str, value: f64) -> Result<()> {
    require(value >= 0.0 && (value as f32).is_finite(), option, value, "a number, 0 or more")
}

/// Refuses 0, and a count so large that the product of two could overflow.
pub fn require_count(option: &'static str, value: usize) -> Result<()> {
    const LIMIT: usize = 1 << 24;
    require((1..=LIMIT).contains(&value), option, value, &format!("from 1 to {LIMIT}"))
}
