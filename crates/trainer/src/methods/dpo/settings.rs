//! What DPO's options mean.

use objectives::{Dpo, DpoLoss};

use crate::config::{require, require_not_negative, spelling};
use crate::{Error, LossType, MethodOptions, Result};

const BETA: f64 = 0.1;

pub(super) fn with_defaults(options: &MethodOptions) -> MethodOptions {
    let (beta, loss_type) = (options.beta.or(Some(BETA)), options.loss_type.or(Some(LossType::Sigmoid)));
    MethodOptions { beta, loss_type, ..options.clone() }
}

pub(super) fn objective(options: &MethodOptions) -> Result<Dpo> {
    let loss = match options.loss_type {
        None | Some(LossType::Sigmoid) => DpoLoss::Sigmoid,
        Some(LossType::Ipo) => DpoLoss::Ipo,
        Some(LossType::Hinge) => DpoLoss::Hinge,
        Some(LossType::Robust) => DpoLoss::Robust,
        Some(LossType::ApoZero) => DpoLoss::ApoZero,
        Some(other) => {
            let cause = format!(
                "{} is not a loss of DPO, which has sigmoid, ipo, hinge, robust and apo_zero",
                spelling(&other)
            );
            return Err(Error::option("loss-type", cause));
        }
    };
    let mut dpo = Dpo::new(loss, options.beta.unwrap_or(BETA));
    (dpo.label_smoothing, dpo.sft_weight) = (options.dpo.label_smoothing, options.dpo.sft_weight);
    require(dpo.beta > 0.0 && dpo.beta.is_finite(), "beta", dpo.beta, "a positive number")?;
    require_not_negative("sft-weight", dpo.sft_weight)?;
    let (smoothing, smooths) = (dpo.label_smoothing, matches!(loss, DpoLoss::Sigmoid | DpoLoss::Robust));
    require((0.0..0.5).contains(&smoothing), "label-smoothing", smoothing, "at least 0 and below 0.5")?;
    require(
        smooths || smoothing == 0.0,
        "label-smoothing",
        smoothing,
        "0 unless the loss is sigmoid or robust",
    )?;
    Ok(dpo)
}
