//! What KTO's options mean.

use objectives::Kto;

use crate::config::{require, require_not_negative, spelling};
use crate::methods::reference::{self, BETA};
use crate::{Error, LossType, MethodOptions, Result, TrainConfig};

/// One label may outweigh the other this many times before the user hears of it.
const MOST_IMBALANCE: f64 = 1.5;

pub(super) fn estimates_kl(options: &MethodOptions) -> bool {
    options.loss_type != [LossType::ApoZeroUnpaired]
}

pub(super) fn objective(options: &MethodOptions) -> Result<Kto> {
    if let Some(other) =
        options.only_loss()?.filter(|loss| ![LossType::Kto, LossType::ApoZeroUnpaired].contains(loss))
    {
        let cause = format!("{} is not a loss of KTO, which has kto and apo_zero_unpaired", spelling(&other));
        return Err(Error::option("loss-type", cause));
    }
    let mut kto = Kto::new(reference::beta(options)?);
    (kto.desirable_weight, kto.undesirable_weight) =
        (options.kto.desirable_weight, options.kto.undesirable_weight);
    require_not_negative("desirable-weight", kto.desirable_weight)?;
    require_not_negative("undesirable-weight", kto.undesirable_weight)?;
    let has_weight = kto.desirable_weight + kto.undesirable_weight > 0.0;
    require(has_weight, "desirable-weight", 0, "positive if --undesirable-weight is 0")?;
    Ok(kto)
}

pub(super) fn resolve(config: &mut TrainConfig) -> Result<()> {
    let options = &mut config.objective;
    options.beta.get_or_insert(BETA);
    if options.loss_type.is_empty() {
        options.loss_type.push(LossType::Kto);
    }
    let wanted = "at least 2, since KTO estimates its KL term from each prompt with another one's answer; \
                  --micro-batch-tokens saves memory instead";
    for (option, size) in [
        ("per-device-train-batch-size", Some(config.per_device_train_batch_size)),
        ("per-device-eval-batch-size", config.evaluation.per_device_eval_batch_size),
    ] {
        require(size != Some(1) || !estimates_kl(options), option, 1, wanted)?;
    }
    Ok(())
}

/// What to tell the user about data with these counts of each label, if anything.
pub(super) fn imbalance(kto: Kto, desirable: usize, undesirable: usize) -> Option<String> {
    let counts = format!("{desirable} answers are desirable and {undesirable} undesirable");
    let (good, bad) = (desirable as f64 * kto.desirable_weight, undesirable as f64 * kto.undesirable_weight);
    let (option, weight) = if desirable == 0 || undesirable == 0 {
        return Some(format!("{counts}; KTO learns from the difference, so give it both"));
    } else if good > MOST_IMBALANCE * bad {
        ("undesirable-weight", good / undesirable as f64)
    } else if bad > MOST_IMBALANCE * good {
        ("desirable-weight", bad / desirable as f64)
    } else {
        return None;
    };
    Some(format!("{counts}; --{option} {weight:.2} would give the two labels the same weight"))
}
