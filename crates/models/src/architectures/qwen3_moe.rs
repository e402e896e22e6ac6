//! Qwen3-MoE: Qwen3 with routed experts in place of some or all of its MLPs.

use lora::LayerKind;

use super::family::Family;
use super::qwen3;
use super::standard::{Decoder, Layer, sliding_window};
use crate::description::{FeedForwardConfig, GgufConfig, MatrixSpec, MixtureConfig, MlpConfig, RouterConfig};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("qwen3_moe", describe);

const MAX_ACTIVE_EXPERTS: usize = 256;

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let (decoder, has_bias) = (Decoder::read(settings, None)?, settings.flag("attention_bias")?);
    let window = if settings.flag("use_sliding_window")? { sliding_window(settings)? } else { None };
    let mut experts = Experts::read(settings, settings.flag("norm_topk_prob")?)?;
    experts.keeps_former_names = true;
    let dense: Vec<usize> = settings.get("mlp_only_layers")?.unwrap_or_default();
    let step = settings.size("decoder_sparse_step", Some(1))?;
    let is_dense = |index: usize| dense.contains(&index) || !(index + 1).is_multiple_of(step);

    let mut gguf = qwen3::gguf(&decoder, "qwen3moe", has_bias);
    experts.add_to(&mut gguf);
    gguf.refuse_if((0..decoder.layers).any(is_dense), "a Qwen3-MoE with dense layers");
    gguf.refuse_if(!experts.routing.renormalised, "a Qwen3-MoE without `norm_topk_prob`");
    Ok(decoder.model(gguf, |layer| {
        let mlp = match is_dense(layer.index) {
            true => layer.mlp().into(),
            false => FeedForwardConfig::Mixture(experts.mixture(layer).into()),
        };
        layer.assemble(qwen3::attention(layer, has_bias).within(window), mlp)
    }))
}

/// The settings of routed experts.
pub(super) struct Experts {
    routing: RouterConfig,
    width: usize,
    /// Whether PEFT takes `gate`, `gate_proj` and the like to mean the router and the experts too.
    keeps_former_names: bool,
}

impl Experts {
    pub fn read(settings: &Settings, renormalised: bool) -> Result<Self, Error> {
        let experts = settings.size("num_experts", settings.get("num_local_experts")?)?;
        let active = settings.size("num_experts_per_tok", None)?;
        if active > experts {
            return Err(
                settings.invalid("num_experts_per_tok", format!("is more than the {experts} experts"))
            );
        }
        if active > MAX_ACTIVE_EXPERTS {
            let cause = format!("is {active}; the limit is {MAX_ACTIVE_EXPERTS}");
            return Err(settings.invalid("num_experts_per_tok", cause));
        }
        let loss_weight = settings.get("router_aux_loss_coef")?.unwrap_or(0.001);
        if loss_weight < 0.0 {
            return Err(settings.invalid("router_aux_loss_coef", "is negative"));
        }
        let width = settings.size("moe_intermediate_size", None)?;
        settings
            .check_shape("moe_intermediate_size", &[experts, width, settings.size("hidden_size", None)?])?;
        let routing = RouterConfig { experts, active, renormalised, loss_weight };
        Ok(Self { routing, width, keeps_former_names: false })
    }

    pub fn add_to(&self, gguf: &mut GgufConfig) {
        gguf.add_sizes(&[
            ("expert_count", self.routing.experts),
            ("expert_feed_forward_length", self.width),
            ("expert_used_count", self.routing.active),
        ]);
    }

    pub fn mixture(&self, layer: Layer<'_>) -> MixtureConfig {
        self.mixture_in(layer, "mlp.experts")
    }

    /// The same, with the experts in another `module`.
    pub fn mixture_in(&self, layer: Layer<'_>, module: &str) -> MixtureConfig {
        let (experts, width, hidden) = (self.routing.experts, self.width, layer.decoder.hidden);
        // A bare parameter, which was once the `modules` of `parent`.
        let parameter = |parent: &str, modules: &[&str], copies| {
            let former = modules.iter().filter(|_| self.keeps_former_names);
            let former_names = former.map(|module| layer.full_name(&format!("{parent}.{module}"))).collect();
            LayerKind::Parameter { copies, former_names }
        };
        let stack = |name, expert_modules: &'static [_], gguf_names: Vec<_>, dims| {
            let linear = layer.linear(&format!("{module}.{name}"), gguf_names[0], dims);
            let kind = parameter(module, expert_modules, experts);
            MatrixSpec { kind, expert_modules, gguf_names, ..linear }
        };
        let router = layer.linear("mlp.gate.weight", "ffn_gate_inp", [experts, hidden]);
        let gguf_names = vec!["ffn_gate_exps", "ffn_up_exps"];
        MixtureConfig {
            routing: self.routing,
            router: MatrixSpec { kind: parameter("mlp", &["gate"], 1), ..router },
            experts: MlpConfig {
                gate_up: vec![stack(
                    "gate_up_proj",
                    &["gate_proj", "up_proj"],
                    gguf_names,
                    [2 * width, hidden],
                )],
                activation: layer.decoder.activation,
                down: stack("down_proj", &["down_proj"], vec!["ffn_down_exps"], [hidden, width]),
            },
            scales: None,
            shared: None,
            parallel: None,
        }
    }
}
