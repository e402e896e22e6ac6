//! Gemma 4's text model: Gemma 3 with wider heads in its full layers and a norm on the values. The small models have
//! per-layer embeddings and share keys and values, and 26B-A4B has experts beside each MLP.

use std::collections::BTreeMap;

use kernels::Heads;
use lora::LayerKind;
use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use super::qwen3_moe::Experts;
use super::standard::{Decoder, Layer};
use super::windows::Windows;
use super::{gemma3, qwen3};
use crate::description::{
    AttentionConfig, FeedForwardConfig, GgufConfig, GgufValue, KeysAndValues, LayerConfig,
    LayerEmbeddingsConfig, LayerInputConfig, MatrixSpec, MixtureConfig, NormConfig, ParallelConfig,
    QueryKeyNorms, ResidualConfig, VectorSpec,
};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("gemma4", describe).beside(&[
    "model.vision_tower",
    "model.audio_tower",
    "model.embed_vision",
    "model.embed_audio",
    "model.vision_embedder",
]);
/// The 12B model, which takes images and sound with no encoder.
pub(super) const UNIFIED_FAMILY: Family =
    Family { model_type: "gemma4_unified", describe: describe_unified, ..FAMILY };

fn describe_unified(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.only("hidden_size_per_layer_input", 0)?;
    settings.only("enable_moe_block", false)?;
    describe(&settings.with_defaults(json!({"hidden_size_per_layer_input": 0, "sliding_window": 1024})))
}

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let settings = &settings.with_defaults(json!({
        "vocab_size": 262_144, "num_key_value_heads": 4, "max_position_embeddings": 131_072, "sliding_window": 512,
        "tie_word_embeddings": true, "hidden_size_per_layer_input": 256, "rope_theta": 1e6,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }));
    // Only an image's tokens look ahead.
    settings.only("use_bidirectional_attention", "vision".to_owned())?;
    settings.only("attention_bias", false)?;
    let sliding = gemma3::read(settings)?;
    let (mut windows, layers) = (Windows::read(&sliding, settings, 6)?, sliding.layers);
    windows.slides[layers - 1] = false;
    let heads = full_heads(settings, &sliding, &windows)?;
    let [full_rope, rope] = windows.ropes(settings, [heads.size, sliding.heads.size], 1e4)?;
    let decoders = [Decoder { heads, rope: full_rope, ..sliding.clone() }, Decoder { rope, ..sliding }];
    let lenders = lenders(settings, &windows.slides)?;
    let (keys_are_values, doubles) =
        (settings.flag("attention_k_eq_v")?, settings.flag("use_double_wide_mlp")?);
    let width = |index: usize| decoders[0].mlp_width << usize::from(doubles && lenders[index].is_some());
    let experts = settings.flag("enable_moe_block")?.then(|| {
        let active = settings.size("top_k_experts", None)?;
        Experts::read(
            &settings.with_defaults(json!({"num_experts_per_tok": active, "router_aux_loss_coef": 0})),
            true,
        )
    });
    let (experts, embeddings) = (experts.transpose()?, layer_embeddings(settings, &decoders[0])?);
    let input_width = embeddings.as_ref().map_or(0, |own| own.norm.weight.shape[0]);

    let mut gguf = gguf(&decoders, &windows, input_width, lenders.iter().flatten().count());
    gguf.set(
        "feed_forward_length",
        GgufValue::Integers((0..layers).map(|index| width(index) as i32).collect()),
    );
    experts.iter().for_each(|experts| experts.add_to(&mut gguf));
    let mut model = gemma3::model(&decoders[0], settings, gguf, |Layer { index, .. }| {
        let layer = Layer { decoder: &decoders[usize::from(windows.slides[index])], index };
        let attention = attention(layer, &lenders, keys_are_values && !windows.slides[index]);
        let mlp = layer.mlp_named("mlp", ["ffn_gate", "ffn_up", "ffn_down"], width(index));
        let own = LayerConfig {
            layer_input: (input_width > 0).then(|| layer_input(layer, input_width)),
            output_scale: Some(layer.vector("layer_scalar", "layer_output_scale.weight", &[1])),
            ..gemma3::assemble(layer, attention.within(windows.of(layer)), mlp.into())
        };
        experts.iter().fold(own, |own, experts| with_experts(layer, own, experts))
    })?;
    // Published checkpoints have these tensors in the layers that borrow too.
    for index in (0..layers).filter(|index| lenders[*index].is_some()) {
        let layer = Layer { decoder: &decoders[0], index };
        model
            .ignored
            .extend(["k_proj", "v_proj", "k_norm"].map(|own| layer.full_name(&format!("self_attn.{own}."))));
    }
    Ok(ModelConfig { layer_embeddings: embeddings, ..model })
}

/// The heads of the layers that have no window. transformers saves them by layer, and Google by kind.
fn full_heads(settings: &Settings, decoder: &Decoder, windows: &Windows) -> Result<Heads, Error> {
    #[derive(Deserialize, Default, Clone, Copy, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Own {
        head_dim: Option<usize>,
        num_key_value_heads: Option<usize>,
    }
    const KEY: &str = "per_layer_config";
    let mut own = Own {
        head_dim: Some(settings.get("global_head_dim")?.unwrap_or(512)),
        num_key_value_heads: settings.get("num_global_key_value_heads")?,
    };
    if let Some(listed) = settings.get::<BTreeMap<String, Own>>(KEY)? {
        let listed: BTreeMap<_, _> =
            listed.into_iter().map(|(key, own)| (key.parse::<usize>().ok(), own)).collect();
        let of = |index| listed.get(&Some(index)).copied().unwrap_or_default();
        own = of(decoder.layers - 1);
        if (0..decoder.layers)
            .any(|index| of(index) != if windows.slides[index] { Own::default() } else { own })
        {
            return Err(settings.invalid(KEY, "must be the same for each full layer, and name no other"));
        }
    } else if !settings.flag("attention_k_eq_v")? {
        own.num_key_value_heads = None;
    }
    let stated = json!({
        "head_dim": own.head_dim.unwrap_or(decoder.heads.size),
        "num_key_value_heads": own.num_key_value_heads.unwrap_or(decoder.heads.keys),
    });
    Ok(gemma3::read(&settings.without("head_dim").without("num_key_value_heads").with_defaults(stated))?
        .heads)
}

/// For each of the last layers, the one whose keys and values it borrows: the last of its kind that has any.
fn lenders(settings: &Settings, slides: &[bool]) -> Result<Vec<Option<usize>>, Error> {
    const KEY: &str = "num_kv_shared_layers";
    let first = slides.len().saturating_sub(settings.get(KEY)?.unwrap_or(0));
    let lender = |index: usize| {
        let found = slides[..first].iter().rposition(|own| *own == slides[index]);
        found.ok_or_else(|| settings.invalid(KEY, "leaves a kind of layer with no keys and values"))
    };
    (0..slides.len()).map(|index| (index >= first).then(|| lender(index)).transpose()).collect()
}

fn attention(layer: Layer<'_>, lenders: &[Option<usize>], keys_are_values: bool) -> AttentionConfig {
    let mut own = AttentionConfig { scale: Some(1.0), ..qwen3::attention(layer, false) };
    if let Some(lender) = lenders[layer.index] {
        own.inputs.truncate(1);
        let norms = own.norms.map(|both| QueryKeyNorms::Queries(both.all()[0].clone()));
        return AttentionConfig { norms, source: KeysAndValues::Borrowed { layer: lender }, ..own };
    }
    own.inputs.truncate(if keys_are_values { 2 } else { 3 });
    if lenders.contains(&Some(layer.index)) {
        own.source = KeysAndValues::Lent { layer: layer.index };
    }
    AttentionConfig { value_norm_epsilon: Some(layer.decoder.epsilon), ..own }
}

/// The layer's MLP goes beside the experts, and takes its norm with it.
fn with_experts(layer: Layer<'_>, mut own: LayerConfig, experts: &Experts) -> LayerConfig {
    let (FeedForwardConfig::Dense(mlp), Some(before_mlp)) =
        (own.mlp.clone(), own.mlp_residual.pre_norm.take())
    else {
        return own;
    };
    let (&Decoder { hidden, epsilon, .. }, mixture) = (layer.decoder, experts.mixture_in(layer, "experts"));
    let (norm, count) = (|name, gguf_name| layer.norm(name, gguf_name, hidden), mixture.routing.experts);
    let weight = layer.vector("router.scale", "ffn_gate_inp.scale", &[hidden]);
    let before_router = NormConfig { weight, scale: (hidden as f32).sqrt().recip(), epsilon };
    let mixture = MixtureConfig {
        router: layer.linear("router.proj", "ffn_gate_inp", [count, hidden]),
        scales: Some(layer.vector("router.per_expert_scale", "ffn_down_exps.scale", &[count])),
        parallel: Some(ParallelConfig {
            mlp: *mlp,
            pre_norms: [before_mlp, before_router, norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2")],
            post_norms: [
                norm("post_feedforward_layernorm_1", "post_ffw_norm_1"),
                norm("post_feedforward_layernorm_2", "post_ffw_norm_2"),
            ],
        }),
        ..mixture
    };
    LayerConfig { mlp: FeedForwardConfig::Mixture(mixture.into()), ..own }
}

fn layer_embeddings(settings: &Settings, decoder: &Decoder) -> Result<Option<LayerEmbeddingsConfig>, Error> {
    const KEY: &str = "hidden_size_per_layer_input";
    if settings.get::<usize>(KEY)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    let (width, rows) =
        (settings.size(KEY, None)?, settings.size("vocab_size_per_layer_input", Some(262_144))?);
    if rows < decoder.vocabulary {
        return Err(settings.invalid("vocab_size_per_layer_input", "is below `vocab_size`"));
    }
    settings.check_shape(KEY, &[decoder.layers, width, rows.max(decoder.hidden)])?;
    let all = decoder.layers * width;
    let table =
        MatrixSpec::new("model.embed_tokens_per_layer.weight".into(), "per_layer_token_embd", [rows, all]);
    let weight = VectorSpec::new(
        "model.per_layer_projection_norm.weight".into(),
        "per_layer_proj_norm.weight".into(),
        &[width],
    );
    Ok(Some(LayerEmbeddingsConfig {
        table: MatrixSpec { kind: LayerKind::Parameter { copies: 1, former_names: Vec::new() }, ..table },
        projection: MatrixSpec::new(
            "model.per_layer_model_projection".into(),
            "per_layer_model_proj",
            [all, decoder.hidden],
        ),
        // transformers divides the projection by √hidden, which before a norm only moves the epsilon.
        norm: NormConfig::new(weight, decoder.epsilon * decoder.hidden as f32),
    }))
}

fn layer_input(layer: Layer<'_>, width: usize) -> LayerInputConfig {
    let (hidden, post_norm) =
        (layer.decoder.hidden, layer.stream_norm("post_per_layer_input_norm", "post_norm"));
    LayerInputConfig {
        gate: layer.linear("per_layer_input_gate", "inp_gate", [width, hidden]),
        activation: layer.decoder.activation,
        output: layer.linear("per_layer_projection", "proj", [hidden, width]),
        residual: ResidualConfig { pre_norm: None, post_norm, scale: 1.0 },
    }
}

fn gguf(
    decoders @ [full, sliding]: &[Decoder; 2],
    windows: &Windows,
    input_width: usize,
    borrowers: usize,
) -> GgufConfig {
    let mut gguf = full.gguf("gemma4");
    gguf.refuse_if(gguf.tensors.is_empty(), "a Gemma 4 whose full layers' `rope_type` is not `proportional`");
    gguf.unadaptable = &["per_layer_model_proj"];
    gguf.add_window_rope(&sliding.rope);
    gguf.add_sizes(&[
        ("attention.sliding_window", windows.size),
        ("attention.key_length_swa", sliding.heads.size),
        ("attention.value_length_swa", sliding.heads.size),
        ("rope.dimension_count_swa", sliding.heads.size),
        ("attention.shared_kv_layers", borrowers),
        ("embedding_length_per_layer_input", input_width),
    ]);
    let keys = windows.slides.iter().map(|slides| decoders[usize::from(*slides)].heads.keys as i32);
    gguf.set("attention.head_count_kv", GgufValue::Integers(keys.collect()));
    gguf.set("attention.sliding_window_pattern", GgufValue::Flags(windows.slides.clone()));
    gguf
}
