//! Descriptions of families that temper does not list yet, held to transformers and PEFT. Between them they set
//! every part of a layer that the listed families leave at its usual value.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::DType;
use burn::tensor::activation::log_softmax;
use kernels::{Cpu, Span, Spans, to_floats};
use lora::Adapter;
use serde::Deserialize;

use super::family::Family;
use super::standard::{Decoder, sliding_window};
use super::{llama, qwen3};
use crate::description::{
    Activation, AttentionConfig, LayerConfig, QueryKeyNorms, ResidualConfig, Rope, Transform,
};
use crate::json::Settings;
use crate::{Error, LoadOptions, Model, ModelConfig, Quantization, Tokens, TrainingPass};

/// Scales on the embeddings, the scores, each branch and the logits.
fn granite(settings: &Settings) -> Result<ModelConfig, Error> {
    let (decoder, number) = (Decoder::read(settings, None)?, |key| settings.required::<f32>(key));
    let (scale, branch_scale) = (Some(number("attention_multiplier")?), number("residual_multiplier")?);
    let mut model = decoder.model(decoder.gguf("granite"), |layer| {
        let mut own = layer.assemble(AttentionConfig { scale, ..llama::attention(layer) }, layer.mlp());
        (own.mixer_residual.scale, own.mlp_residual.scale) = (branch_scale, branch_scale);
        own
    });
    model.embedding_scale = number("embedding_multiplier")?;
    model.logit_scale = number("logits_scaling")?.recip();
    Ok(model)
}

/// Some layers have no rotary embedding.
fn smollm3(settings: &Settings) -> Result<ModelConfig, Error> {
    let (decoder, turns) = (Decoder::read(settings, None)?, settings.required::<Vec<u8>>("no_rope_layers")?);
    Ok(decoder.model(decoder.gguf("smollm3"), |layer| {
        let mut attention = llama::attention(layer);
        attention.rope.take_if(|_| turns[layer.index] == 0);
        layer.assemble(attention, layer.mlp())
    }))
}

/// Norms after each branch and none before, and norms over all heads.
fn olmo2(settings: &Settings) -> Result<ModelConfig, Error> {
    let decoder = Decoder::read(settings, None)?;
    Ok(decoder.model(decoder.gguf("olmo2"), |layer| {
        let norms = QueryKeyNorms::AllHeads([
            layer.norm("self_attn.q_norm", "attn_q_norm", decoder.heads.query_width()),
            layer.norm("self_attn.k_norm", "attn_k_norm", decoder.heads.key_width()),
        ]);
        let after = |name, gguf_name| {
            let post_norm = Some(layer.norm(name, gguf_name, decoder.hidden));
            ResidualConfig { pre_norm: None, post_norm, scale: 1.0 }
        };
        LayerConfig {
            mixer: AttentionConfig { norms: Some(norms), ..layer.attention() }.into(),
            mixer_residual: after("post_attention_layernorm", "post_attention_norm"),
            mlp: layer.mlp().into(),
            mlp_residual: after("post_feedforward_layernorm", "post_ffw_norm"),
        }
    }))
}

/// GELU, norms on both sides of each branch, and a rotary table for each kind of layer.
fn gemma3(settings: &Settings) -> Result<ModelConfig, Error> {
    let mut decoder = Decoder::read(settings, None)?;
    (decoder.activation, decoder.norm_transform) = (Activation::GeluTanh, Transform::AddOne);
    let rope = |kind| {
        let parameters = settings.child("rope_parameters")?.unwrap().child(kind)?.unwrap();
        Rope::from_parameters(settings, &parameters, decoder.heads.size).map(Arc::new)
    };
    let kinds = [(rope("full_attention")?, None), (rope("sliding_attention")?, sliding_window(settings)?)];
    let slides = decoder.layers_of_type(settings, "sliding_attention")?.unwrap();
    let scale = Some(settings.required::<f32>("query_pre_attn_scalar")?.sqrt().recip());
    let model = decoder.model(decoder.gguf("gemma3"), |layer| {
        let (rope, window) = kinds[usize::from(slides[layer.index])].clone();
        let attention = AttentionConfig { rope: Some(rope), scale, ..qwen3::attention(layer, false) };
        let mut own = layer.assemble(attention.within(window), layer.mlp());
        let norm = |name, gguf_name| Some(layer.norm(name, gguf_name, decoder.hidden));
        own.mixer_residual.post_norm = norm("post_attention_layernorm", "post_attention_norm");
        own.mlp_residual.pre_norm = norm("pre_feedforward_layernorm", "ffn_norm");
        own.mlp_residual.post_norm = norm("post_feedforward_layernorm", "post_ffw_norm");
        own
    });
    Ok(ModelConfig { embedding_scale: (decoder.hidden as f32).sqrt(), ..model })
}

const UNLISTED: [Family; 4] = [
    Family::new("granite", granite),
    Family::new("smollm3", smollm3),
    Family::new("olmo2", olmo2),
    Family::new("gemma3_text", gemma3),
];

#[derive(Deserialize)]
struct Expected {
    ids: Vec<u32>,
    /// Of each token but the first.
    log_probs: Vec<f32>,
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let largest =
        |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    assert_eq!(found.len(), expected.len());
    let error = largest(&mut found.iter().zip(expected).map(|(found, expected)| found - expected))
        / largest(&mut expected.iter().copied());
    assert!(error <= tolerance, "the error is {error:e} of the largest value");
}

#[test]
fn norms_scales_activations_and_rotary_tables_compute_what_transformers_does() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures/unlisted");
    for Family { model_type, describe, .. } in UNLISTED {
        println!("{model_type}");
        let (folder, device) = (fixtures.join(model_type), Default::default());
        let config = describe(&Settings::open(&folder.join("config.json")).unwrap()).unwrap();
        let options = LoadOptions::new(Quantization::None, DType::F32);
        let model = Model::<Cpu>::load_as(config, &folder, &options, &device, None, &mut |_, _| {}).unwrap();
        // PEFT's gradient for the sum of the log-probabilities is stored as a second adapter.
        let [adapter, gradient] = ["adapter", "gradient"]
            .map(|name| Adapter::load(&folder.join(name), model.linear_layers(), &device).unwrap());
        let Expected { ids, log_probs } = tensor_file::read_json(&folder.join("expected.json"), 1 << 20)
            .map(|own| serde_json::from_value(own.into()).unwrap())
            .unwrap();
        let tokens = Tokens::new(ids.clone(), Spans::from_lengths([ids.len()]))
            .predicting((0..log_probs.len() as u32).collect(), ids[1..].to_vec());

        for recomputed_layers in [0, usize::MAX] {
            let pass = TrainingPass { recomputed_layers, ..TrainingPass::new(0, 0) };
            let ((found, tape), mut sum) =
                (model.forward(&tokens, &adapter, pass), adapter.factors().zeros_like());
            model.backward(tape, found.ones_like(), &mut sum);
            assert_close(&to_floats(found), &log_probs, 2e-6);
            assert_close(&to_floats(sum), &to_floats(gradient.factors().clone()), 1e-5);
        }

        let mut cache = model.cache(ids.len());
        let next = |(row, pair): (usize, &[u32])| {
            let token = Tokens::new(vec![pair[0]], Spans::new(vec![Span::cached(0..1, 0..row + 1)]));
            to_floats(log_softmax(model.next_logits(&token, Some(&adapter), &mut cache), 1))[pair[1] as usize]
        };
        assert_close(&ids.windows(2).enumerate().map(next).collect::<Vec<_>>(), &log_probs, 2e-6);
    }
}
