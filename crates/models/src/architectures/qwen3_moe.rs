//! Qwen3-MoE: Qwen3 with routed experts in place of some or all of its MLPs.

use super::qwen3;
use crate::config::MixtureConfig;
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let mut model = qwen3::with_head_norms(settings, None)?;
    if settings.flag("use_sliding_window")? {
        model.slide(settings, |_| true)?;
    }
    let mut mixture = MixtureConfig::read(settings)?;
    mixture.renormalised = settings.flag("norm_topk_prob")?;
    mixture.keeps_former_names = true;

    let dense: Vec<usize> = settings.get("mlp_only_layers")?.unwrap_or_default();
    let step = settings.size("decoder_sparse_step", Some(1))?;
    for (index, layer) in model.plan.iter_mut().enumerate() {
        layer.mixture = (!dense.contains(&index) && (index + 1).is_multiple_of(step)).then_some(mixture);
    }
    Ok(model)
}
