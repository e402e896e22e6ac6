//! The text models of Qwen3.5 and 3.6: mostly gated delta-rule layers, and gated attention between.

use kernels::DeltaHeads;
use serde_json::json;

use super::family::Family;
use super::qwen3;
use super::qwen3_moe::Experts;
use super::standard::{Decoder, Layer};
use super::windows::{all_but_every, period_of};
use crate::description::{
    DeltaConfig, FeedForwardConfig, GgufConfig, GgufValue, LayerConfig, MatrixSpec, MixerConfig,
    MixtureConfig, NormConfig, Permutation, Transform, VectorSpec,
};
use crate::json::Settings;
use crate::{Error, ModelConfig};

/// Its checkpoints also hold a vision tower, and a head for multi-token prediction.
pub(super) const FAMILY: Family = Family::new("qwen3_5", describe).beside(&["model.visual", "mtp"]);
pub(super) const MIXTURE_FAMILY: Family =
    Family { model_type: "qwen3_5_moe", describe: describe_mixture, ..FAMILY };

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let hybrid = Hybrid::read(settings)?;
    Ok(hybrid.model(hybrid.gguf("qwen35"), |layer| layer.mlp().into()))
}

/// The same, with routed experts and one shared expert in place of each MLP.
fn describe_mixture(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.only("mlp_only_layers", Vec::<usize>::new())?;
    settings.only("norm_topk_prob", true)?;
    let width = settings.size("shared_expert_intermediate_size", None)?;
    let hybrid = Hybrid::read(&settings.with_defaults(json!({"intermediate_size": width})))?;
    let experts = Experts::read(settings, true)?;

    let mut gguf = hybrid.gguf("qwen35moe");
    if settings.get::<usize>("intermediate_size")?.is_none() {
        gguf.settings.retain(|(key, _)| *key != "feed_forward_length");
    }
    experts.add_to(&mut gguf);
    gguf.add_sizes(&[("expert_shared_feed_forward_length", width)]);
    Ok(hybrid.model(gguf, |layer| {
        let gguf_names = ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"];
        let expert = layer.mlp_named("mlp.shared_expert", gguf_names, width);
        let gate = layer.linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", [1, layer.decoder.hidden]);
        let mixture = MixtureConfig { shared: Some((expert, gate)), ..experts.mixture(layer) };
        FeedForwardConfig::Mixture(mixture.into())
    }))
}

struct Hybrid {
    decoder: Decoder,
    has_bias: bool,
    heads: DeltaHeads,
    /// For each layer, whether it has the delta rule in place of attention.
    is_linear: Vec<bool>,
}

impl Hybrid {
    fn read(settings: &Settings) -> Result<Self, Error> {
        let settings = &settings.with_defaults(json!({"partial_rotary_factor": 0.25}));
        settings.only("attn_output_gate", true)?;
        if settings.get::<String>("output_gate_type")?.is_some_and(|own| own != "swish" && own != "silu") {
            return Err(settings.unsupported("output_gate_type"));
        }
        settings.only("mamba_ssm_dtype", "float32".to_owned())?;
        let mut decoder = Decoder::read_with_partial_rotary(settings, Some(256))?;
        decoder.norm_transform = Transform::AddOne;

        let (size, hidden) = (|key| settings.size(key, None), decoder.hidden);
        let keys = [size("linear_num_key_heads")?, size("linear_key_head_dim")?];
        let values = [size("linear_num_value_heads")?, size("linear_value_head_dim")?];
        if !values[0].is_multiple_of(keys[0]) {
            let cause = format!("must divide the {} value heads", values[0]);
            return Err(settings.invalid("linear_num_key_heads", cause));
        }
        let taps = settings.size("linear_conv_kernel_dim", Some(4))?;
        if taps < 2 {
            return Err(settings.unsupported("linear_conv_kernel_dim"));
        }
        settings
            .check_shape("linear_key_head_dim", &[values[0], keys[1], values[1].max(hidden).max(taps)])?;
        settings.check_shape("linear_value_head_dim", &[values[0], values[1], hidden.max(taps)])?;
        let stated = decoder.layers_of_type(settings, "linear_attention")?;
        let interval = settings.size("full_attention_interval", Some(4))?;
        Ok(Self {
            is_linear: stated.unwrap_or_else(|| all_but_every(interval, decoder.layers)),
            decoder,
            has_bias: settings.flag("attention_bias")?,
            heads: DeltaHeads::new(keys, values, taps),
        })
    }

    fn gguf(&self, architecture: &'static str) -> GgufConfig {
        let mut gguf = qwen3::gguf(&self.decoder, architecture, self.has_bias);
        // Time, height and width take the pairs in turn. In text all three are the same position.
        let pairs = self.decoder.rope.frequencies.len() as i32;
        let sections = vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
        gguf.settings.insert(0, ("rope.dimension_sections", GgufValue::Integers(sections)));
        gguf
    }

    fn model(&self, mut gguf: GgufConfig, mlp: impl Fn(Layer<'_>) -> FeedForwardConfig) -> ModelConfig {
        let (heads, interval) = (self.heads, period_of(&self.is_linear));
        gguf.refuse_if(heads.key_size != heads.value_size, "delta-rule keys and values of different widths");
        gguf.refuse_if(interval.is_none(), "`layer_types` whose attention does not come at an even interval");
        gguf.add_sizes(&[
            ("full_attention_interval", interval.unwrap_or(1)),
            ("ssm.conv_kernel", heads.taps),
            ("ssm.state_size", heads.value_size),
            ("ssm.group_count", heads.keys),
            ("ssm.time_step_rank", heads.values),
            ("ssm.inner_size", heads.value_width()),
        ]);
        self.decoder.model(gguf, |layer| {
            let mixer = if self.is_linear[layer.index] { self.delta(layer) } else { self.attention(layer) };
            let mlp_residual = layer.pre_norm("post_attention_layernorm", "post_attention_norm");
            LayerConfig { mlp_residual, ..layer.assemble(mixer, mlp(layer)) }
        })
    }

    fn attention(&self, layer: Layer<'_>) -> MixerConfig {
        let mut attention = qwen3::attention(layer, self.has_bias);
        attention.is_gated = true;
        attention.inputs[0].dims[0] *= 2;
        attention.into()
    }

    fn delta(&self, layer: Layer<'_>) -> MixerConfig {
        let (heads, hidden) = (self.heads, self.decoder.hidden);
        // transformers keeps together the value heads that share a key head; llama.cpp goes through the key
        // heads again and again.
        let tiled =
            |start, width| Some(Permutation { start, grid: [heads.keys, heads.values / heads.keys], width });
        let channels = tiled(2 * heads.keys * heads.key_size, heads.value_size);
        let (values, each_head) = (tiled(0, heads.value_size), tiled(0, 1));
        let input = |name, gguf_name, outputs, gguf_rows| MatrixSpec {
            gguf_rows,
            ..layer.linear(&format!("linear_attn.{name}"), gguf_name, [outputs, hidden])
        };
        let vector = |name, gguf_name, shape: &[usize], gguf_rows| VectorSpec {
            gguf_rows,
            ..layer.vector(&format!("linear_attn.{name}"), gguf_name, shape)
        };
        let output = layer.linear("linear_attn.out_proj", "ssm_out", [hidden, heads.value_width()]);
        MixerConfig::Delta(Box::new(DeltaConfig {
            heads,
            inputs: [
                input("in_proj_qkv", "attn_qkv", heads.channels(), channels),
                input("in_proj_z", "attn_gate", heads.value_width(), values),
                input("in_proj_b", "ssm_beta", heads.values, each_head),
                input("in_proj_a", "ssm_alpha", heads.values, each_head),
            ],
            convolution: vector(
                "conv1d.weight",
                "ssm_conv1d.weight",
                &[heads.channels(), 1, heads.taps],
                channels,
            ),
            decay_rates: VectorSpec {
                transform: Transform::NegativeExp,
                ..vector("A_log", "ssm_a", &[heads.values], each_head)
            },
            decay_biases: vector("dt_bias", "ssm_dt.bias", &[heads.values], each_head),
            // Unlike the model's other norms, this one stores its weight as it is.
            norm: NormConfig::new(
                vector("norm.weight", "ssm_norm.weight", &[heads.value_size], None),
                self.decoder.epsilon,
            ),
            output: MatrixSpec { gguf_columns: values, ..output },
        }))
    }
}
