//! What the methods that compare a policy with its reference have in common.

use crate::config::require;
use crate::{Event, Events, MethodOptions, Result, Trainer};

/// TRL's default for DPO, KTO and ORPO.
pub(super) const BETA: f64 = 0.1;

pub(super) fn beta(options: &MethodOptions) -> Result<f64> {
    let beta = options.beta.unwrap_or(BETA);
    require(beta > 0.0 && beta.is_finite(), "beta", beta, "a positive number")?;
    Ok(beta)
}

/// As TRL does. With dropout, a policy would differ from its reference before any step.
pub(super) fn turn_dropout_off(trainer: &mut Trainer, method: &str, events: Events<'_>) {
    trainer.set_dropout(false);
    if trainer.adapter().is_some_and(|adapter| adapter.config.dropout > 0.0) {
        events(Event::Notice(format!("dropout is off in {method}, as it is in TRL")));
    }
}
