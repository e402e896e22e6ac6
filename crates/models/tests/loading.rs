//! Checkpoints that are damaged, or that ask for what is not implemented.

use std::path::Path;

use burn::tensor::DType;
use kernels::{Cpu, Spans, to_floats};
use models::{Error, LoadOptions, Model, ModelConfig, Quantization, Tokens};
use serde_json::{Value, json};
use tempfile::TempDir;

fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures").join(name).read_dir().unwrap()
    {
        let path = file.unwrap().path();
        if path.is_file() {
            std::fs::copy(&path, copy.path().join(path.file_name().unwrap())).unwrap();
        }
    }
    copy
}

fn edited(name: &str, file: &str, changes: Value) -> TempDir {
    let copy = copy_of(name);
    let mut settings: Value =
        serde_json::from_slice(&std::fs::read(copy.path().join(file)).unwrap()).unwrap();
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(copy.path().join(file), settings.to_string()).unwrap();
    copy
}

fn load(folder: &TempDir) -> Result<Model<Cpu>, Error> {
    Model::load(
        folder.path(),
        &LoadOptions::new(Quantization::Nf4, DType::BF16),
        &Default::default(),
        |_, _| {},
    )
}

#[test]
fn a_wrong_config_is_refused_by_name() {
    for (changes, message) in [
        (json!({"model_type": "gpt2"}), "\"gpt2\" is not supported; temper has gemma3"),
        (json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        (json!({"attention_dropout": 0.1}), "`attention_dropout` is 0.1"),
        (json!({"rope_scaling": {"type": "dynamic"}}), "`rope_scaling.type` is \"dynamic\""),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "`quantization_config.quant_method`"),
        (json!({"hidden_size": 0}), "`hidden_size` is 0"),
        (json!({"hidden_size": "64"}), "`hidden_size` is wrong"),
        (json!({"num_key_value_heads": 3}), "must divide"),
        (json!({"intermediate_size": 192}), "gate_proj.weight` has shape [128, 64], not [192, 64]"),
        (json!({"num_hidden_layers": 1, "layer_types": null}), "has no place in this architecture"),
        (json!({"tie_word_embeddings": false}), "`lm_head.weight` is missing"),
    ] {
        for name in ["qwen3", "qwen3-nf4"] {
            let error = load(&edited(name, "config.json", changes.clone())).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}

#[test]
fn a_cut_or_absent_shard_is_named() {
    let folder = copy_of("llama");
    let shard = folder.path().join("model-00002-of-00003.safetensors");
    std::fs::File::options().write(true).open(&shard).unwrap().set_len(50_000).unwrap();
    let error = load(&folder).unwrap_err().to_string();
    assert!(error.contains("model-00002-of-00003.safetensors") && error.contains("cut short"), "{error}");
    std::fs::remove_file(&shard).unwrap();
    assert!(load(&folder).unwrap_err().to_string().contains("model-00002-of-00003.safetensors"));
}

#[test]
fn an_index_cannot_reach_outside_its_folder() {
    let folder =
        edited("llama", "model.safetensors.index.json", json!({"weight_map": {"w": "../other.safetensors"}}));
    assert!(load(&folder).unwrap_err().to_string().contains("not a file beside it"));
}

#[test]
fn old_and_new_spellings_of_the_rotary_settings_agree() {
    let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
    let config = |theta| {
        let old = edited(
            "llama",
            "config.json",
            json!({"rope_parameters": null, "rope_scaling": scaling, "rope_theta": theta}),
        );
        ModelConfig::load(old.path()).unwrap()
    };
    let new = ModelConfig::load(copy_of("llama").path()).unwrap();
    assert!(config(10_000) == new && config(500) != new);
}

#[test]
fn a_setting_that_a_family_lacks_is_refused_by_name() {
    for (name, changes, message) in [
        ("qwen3", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is below 1"),
        ("qwen3", json!({"layer_types": ["linear_attention", "full_attention"]}), "has \"linear_attention\""),
        ("qwen2-yarn", json!({"use_sliding_window": false}), "`use_sliding_window` is off"),
        ("mistral", json!({"sliding_window": 0}), "`sliding_window` is 0"),
        ("mistral", json!({"rope_parameters": {"rope_type": "dynamic"}}), "is \"dynamic\""),
        ("qwen3_5_moe", json!({"attn_output_gate": false}), "`attn_output_gate` is false"),
        ("qwen3_5_moe", json!({"linear_num_key_heads": 3}), "must divide the 4 value heads"),
        ("qwen3_5_moe", json!({"num_experts": 6}), "mlp.gate.weight` has shape [5, 64], not [6, 64]"),
        ("qwen3_5_moe", json!({"moe_intermediate_size": 8}), "gate_up_proj` has shape [5, 32, 64]"),
        ("qwen3_moe", json!({"num_experts_per_tok": 6}), "more than the 5 experts"),
        ("qwen3_moe", json!({"mlp_only_layers": []}), "`model.layers.1.mlp.gate.weight` is missing"),
        ("qwen3_5_moe", json!({"output_gate_type": "sigmoid"}), "`output_gate_type` is \"sigmoid\""),
        ("gemma4_moe", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention`"),
        ("gemma4_moe", json!({"num_kv_shared_layers": 1}), "leaves a kind of layer with no keys"),
        ("granite4", json!({"layer_types": ["mamba"]}), "layer_types"),
        ("granite4", json!({"num_local_experts": 4}), "`num_local_experts`"),
        ("phi3", json!({"resid_pdrop": 0.1}), "`resid_pdrop` is 0.1"),
        (
            "gpt_oss-mxfp4",
            json!({"intermediate_size": 32}),
            "gate_up_proj` has shape [128, 64], not [64, 64]",
        ),
        ("mistral-int8", json!({"intermediate_size": 16}), "has shape [64, 64], not [16, 64]"),
    ] {
        let error = load(&edited(name, "config.json", changes)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn experts_are_quantised_however_they_are_stored() {
    for (name, experts) in [("qwen3_moe", 2 * 5), ("qwen3_5_moe", 3 * 5)] {
        let options = LoadOptions::new(Quantization::None, DType::BF16);
        let dense =
            Model::<Cpu>::load(copy_of(name).path(), &options, &Default::default(), |_, _| {}).unwrap();
        let modules = dense.linear_layers().iter().filter(|layer| layer.kind == lora::LayerKind::Module);
        let packed =
            experts * 3 * 16 * 64 + modules.map(|layer| layer.dims[0] * layer.dims[1]).sum::<usize>();
        // From 16 bits a weight to a little over 4.
        let saved = dense.weights().bytes - load(&copy_of(name)).unwrap().weights().bytes;
        assert!((11.5..12.0).contains(&(8.0 * saved as f64 / packed as f64)), "{name}: {saved} of {packed}");
    }
}

#[test]
fn the_footprint_counts_what_loading_finds() {
    let compact = ["gemma3", "gemma4", "gemma4_moe", "gpt_oss", "granite4", "lfm2", "phi3"];
    for name in ["llama", "qwen2", "qwen3", "mistral", "qwen3_5", "qwen3_moe", "qwen3_5_moe"]
        .into_iter()
        .chain(compact)
    {
        let model = load(&copy_of(name)).unwrap();
        let footprint = model.config().footprint();
        let share = (footprint.packable + footprint.dense + footprint.on_host) as f64
            / model.weights().parameters as f64;
        // The rest is norms, biases and convolutions.
        assert!((0.97..=1.0).contains(&share), "{name}: {share}");
        assert_eq!(footprint.linears, model.linear_layers(), "{name}");
    }
}

#[test]
fn a_quantised_checkpoint_s_footprint_is_what_it_takes_once_loaded() {
    for name in ["llama-nf4", "qwen2-nf4", "mistral-nf4", "mistral-int8", "qwen3_moe-nf4", "qwen3_5_moe-nf4"]
    {
        // That one's experts are packed, as transformers 4 did it.
        let version = if name == "qwen3_moe-nf4" { "4.57.0" } else { "5.0.0" };
        let folder = edited(name, "config.json", json!({"transformers_version": version}));
        let model = load(&folder).unwrap();
        for weights in [Some(folder.path()), None] {
            let footprint = model.config().checkpoint_footprint(weights);
            let share = footprint.weight_bytes(Quantization::None, model.dtype()) as f64
                / model.weights().bytes as f64;
            assert!((0.95..=1.01).contains(&share), "{name}, {weights:?}: {share}");
        }
    }
}

#[test]
fn experts_in_mxfp4_stay_so_beside_layers_in_nf4() {
    let folder = copy_of("gpt_oss-mxfp4");
    let model = load(&folder).unwrap();
    // At this size the experts' biases count.
    let vectors: usize =
        model.config().vectors().iter().map(|own| 4 * own.shape.iter().product::<usize>()).sum();
    for weights in [Some(folder.path()), None] {
        let matrices =
            model.config().checkpoint_footprint(weights).weight_bytes(Quantization::Nf4, model.dtype());
        let share = (matrices + vectors) as f64 / model.weights().bytes as f64;
        assert!((0.99..=1.01).contains(&share), "{weights:?}: {share}");
    }
}

#[test]
fn gemma_3_runs_in_f16_with_a_stream_past_its_range() {
    let folder = copy_of("gemma3");
    let path = folder.path().join("model.safetensors");
    let mut file = std::fs::read(&path).unwrap();
    let length = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<_, _> = serde_json::from_slice(&file[8..][..length]).unwrap();
    // As in the published models, one channel grows far past the others.
    for (_, tensor) in header.iter().filter(|(name, _)| name.ends_with("post_feedforward_layernorm.weight")) {
        let start = 8 + length + tensor["data_offsets"][0].as_u64().unwrap() as usize;
        file[start..][..2].copy_from_slice(&half::bf16::from_f32(3e5).to_le_bytes());
    }
    std::fs::write(path, file).unwrap();
    let tokens = Tokens::new((1..21).collect(), Spans::from_lengths([20]));
    let tokens = tokens.predicting((0..20).collect(), (2..22).collect());
    let [exact, found] = [DType::F32, DType::F16].map(|dtype| {
        let options = LoadOptions::new(Quantization::None, dtype);
        let model = Model::<Cpu>::load(folder.path(), &options, &Default::default(), |_, _| {}).unwrap();
        to_floats(model.log_probs::<Cpu>(&tokens, None, 1.0))
    });
    assert!(
        exact.iter().zip(&found).all(|(exact, found)| (exact - found).abs() < 0.02),
        "{found:?}, {exact:?}"
    );
}

#[test]
fn gguf_takes_a_hybrids_value_heads_in_rounds_of_its_key_heads() {
    let heads = json!({"linear_num_value_heads": 6, "linear_key_head_dim": 2, "linear_value_head_dim": 2});
    let config = ModelConfig::load(edited("qwen3_5_moe", "config.json", heads).path()).unwrap();
    let order = |name: &str| {
        let matrix = config.matrices().find(|matrix| matrix.name.ends_with(name)).unwrap();
        Vec::from_iter((0..matrix.dims[0]).map(|row| matrix.gguf_rows.unwrap().source(row)))
    };
    assert_eq!(order("in_proj_a"), [0, 3, 1, 4, 2, 5]);
    // Two heads of queries and two of keys come first.
    assert_eq!(order("in_proj_qkv")[6..], [6, 7, 8, 9, 14, 15, 10, 11, 16, 17, 12, 13, 18, 19]);
}
