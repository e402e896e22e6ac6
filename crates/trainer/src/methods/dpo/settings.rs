//! What DPO's options mean.

use objectives::{Dpo, DpoLoss};

use crate::config::{require, require_not_negative, spelling};
use crate::methods::reference::{self, BETA};
use crate::{Error, LossType, MethodOptions, Result};

const LOSSES: [(LossType, DpoLoss); 11] = [
    (LossType::Sigmoid, DpoLoss::Sigmoid),
    (LossType::SigmoidNorm, DpoLoss::SigmoidNorm),
    (LossType::Simpo, DpoLoss::Simpo),
    (LossType::Ipo, DpoLoss::Ipo),
    (LossType::Hinge, DpoLoss::Hinge),
    (LossType::Robust, DpoLoss::Robust),
    (LossType::ApoZero, DpoLoss::ApoZero),
    (LossType::ApoDown, DpoLoss::ApoDown),
    (LossType::BcoPair, DpoLoss::BcoPair),
    (LossType::NcaPair, DpoLoss::NcaPair),
    (LossType::SppoHard, DpoLoss::SppoHard),
];

pub(super) fn with_defaults(options: &MethodOptions) -> MethodOptions {
    let mut options = options.clone();
    options.beta.get_or_insert(BETA);
    if options.loss_type.is_empty() {
        options.loss_type.push(LossType::Sigmoid);
    }
    options
}

pub(super) fn uses_reference(options: &MethodOptions) -> bool {
    !options.dpo.reference_free && objective(options).is_ok_and(|dpo| dpo.uses_reference())
}

fn loss(name: LossType) -> Result<DpoLoss> {
    LOSSES.iter().find(|(own, _)| *own == name).map(|(_, loss)| *loss).ok_or_else(|| {
        let names = LOSSES.map(|(name, _)| spelling(&name)).join(", ");
        Error::option(
            "loss-type",
            format!("{} is not a loss of DPO, which has {names} and sft", spelling(&name)),
        )
    })
}

pub(super) fn objective(options: &MethodOptions) -> Result<Dpo> {
    let (names, own) = (with_defaults(options).loss_type, &options.dpo);
    if !own.loss_weights.is_empty() && own.loss_weights.len() != names.len() {
        let cause = format!("there are {} for {} loss(es)", own.loss_weights.len(), names.len());
        return Err(Error::option("loss-weights", cause));
    }
    require_not_negative("sft-weight", own.sft_weight)?;
    let (mut losses, mut sft_weight) = (Vec::new(), own.sft_weight);
    for (index, name) in names.iter().enumerate() {
        let weight = own.loss_weights.get(index).copied().unwrap_or(1.0);
        require_not_negative("loss-weights", weight)?;
        match name {
            LossType::Sft => sft_weight += weight,
            _ => losses.push((loss(*name)?, weight)),
        }
    }
    let mut dpo = Dpo::weighted(losses, reference::beta(options)?);
    (dpo.label_smoothing, dpo.sft_weight) = (own.label_smoothing, sft_weight);
    if dpo.losses().next().is_none() {
        let cause =
            "no loss that compares the answers has a weight; for the chosen ones alone, use --method sft";
        return Err(Error::option("loss-type", cause));
    }

    let (smoothing, smooths) = (dpo.label_smoothing, dpo.losses().any(|(loss, _)| loss.smooths_labels()));
    require((0.0..0.5).contains(&smoothing), "label-smoothing", smoothing, "at least 0 and below 0.5")?;
    let unless_smoothed = "0 unless a loss is sigmoid, sigmoid_norm, simpo or robust";
    require(smooths || smoothing == 0.0, "label-smoothing", smoothing, unless_smoothed)?;
    if let Some(gamma) = own.simpo_gamma {
        require_not_negative("simpo-gamma", gamma)?;
        require(names.contains(&LossType::Simpo), "simpo-gamma", gamma, "left out unless a loss is simpo")?;
        dpo.simpo_gamma = gamma;
    }
    Ok(dpo)
}
