//! A config through its files, and the words of its faults.

use std::fs;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use trainer::*;

fn read(name: &str, text: &str) -> Result<TrainConfig> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    fs::write(&file, text).unwrap();
    Layers::default().file(file, drop)?.config()
}

prop_compose! {
    fn configs()(
        method in select(vec![Method::Sft, Method::Dpo, Method::Grpo]),
        quantization in select(vec![None, Some(Quantization::Nf4), Some(Quantization::None)]),
        optim in select(vec![Optimizer::AdamW, Optimizer::PagedAdamW8Bit]),
        (rate, alpha, top_p) in (1e-9..1.0, 0.01..512.0, 0.01f32..1.0),
        (seed, rank, memory) in (0..=i64::MAX as u64, 1..256usize, 1u64 << 20..1 << 40),
        (shuffle, packing) in any::<(bool, bool)>(),
        system_prompt in "[a-z\u{e9}\u{4e2d}=,#:\"'\\\\-][a-z \n=,#:\"'\\\\-]{0,20}",
        files in prop::collection::vec("[a-z][a-z ,=-]{0,8}\\.jsonl", 1..4),
    ) -> TrainConfig {
        let mut config = TrainConfig::new(method, "owner/model", "");
        config.dataset = files.into_iter().map(Into::into).collect();
        (config.model.quantization, config.optimizer.optim) = (quantization, optim);
        (config.schedule.learning_rate, config.lora.lora_alpha) = (Some(rate), Some(alpha));
        (config.seed, config.lora.lora_r, config.memory) = (seed, Some(rank), Some(Bytes(memory)));
        (config.shuffle, config.data.packing) = (shuffle, packing && method == Method::Sft);
        (config.objective.sampling.top_p, config.data.system_prompt) = (top_p, Some(system_prompt));
        config
    }
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_config_comes_back_from_each_kind_of_file(config in configs()) {
        let Value::Object(mut fields) = json!(config) else { panic!("a config is an object") };
        prop_assert_eq!(&serde_json::from_value::<TrainConfig>(json!(fields)).unwrap(), &config);
        fields.retain(|_, value| !value.is_null());
        for (name, text) in [
            ("run.json", json!(fields).to_string()),
            ("run.toml", toml::to_string(&fields).unwrap()),
            ("run.yaml", serde_norway::to_string(&fields).unwrap()),
        ] {
            let mut found = read(name, &text).unwrap();
            found.model.given.clear();
            prop_assert_eq!(&found, &config, "{}", name);
        }
    }
}

#[test]
fn a_fault_names_the_key_of_a_file_or_the_field_and_never_a_flag() {
    let text = "lr = 'fast'\nseed = [1, 2]\nweight_decay = -1\n[lora]\nr = 0\n";
    let faults = read("run.toml", text).unwrap_err().to_string();
    for key in ["lr", "seed", "weight_decay", "lora_r"] {
        assert!(faults.contains(&format!("run.toml: `{key}`: ")), "{key}\n{faults}");
    }
    assert!(!faults.contains("--"), "{faults}");

    let mut config = TrainConfig::sft("model", "chats.jsonl");
    config.data.max_length = 0;
    assert!(config.validate().unwrap_err().to_string().starts_with("`max_length`: "));
}

#[test]
fn a_tilde_at_the_start_of_a_path_is_the_home_folder() {
    let config = read("run.yaml", "output_dir: ~/runs\ndataset: [~/a.jsonl, ./~/b.jsonl, ~c.jsonl]").unwrap();
    let home = std::env::home_dir().unwrap();
    assert_eq!(config.output_dir, home.join("runs"));
    assert_eq!(config.dataset, [home.join("a.jsonl"), "./~/b.jsonl".into(), "~c.jsonl".into()]);
}
