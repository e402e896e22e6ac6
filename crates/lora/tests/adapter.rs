//! Adapters: their layout, their targets and their files.

use std::path::Path;

use burn::tensor::DType;
use kernels::{Cpu, floats, to_floats};
use lora::{Adapter, Error, LinearShape, LoraConfig, SavedAdapter, Targets};
use serde_json::{Value, json};
use tensor_file::TensorFile;

fn layers(prefix: &str) -> Vec<LinearShape> {
    let layer = |index| {
        [("attn.q_proj", [6, 4]), ("mlp.up_proj", [3, 4])]
            .map(|(name, dims)| LinearShape::new(format!("{prefix}.layers.{index}.{name}"), dims))
    };
    (0..2).flat_map(layer).collect()
}

fn targets(words: &[&str]) -> Targets {
    Targets::from_words(&words.iter().map(|word| word.to_string()).collect::<Vec<_>>())
}

/// An adapter whose values count up from 0.
fn counting(config: LoraConfig) -> Adapter<Cpu> {
    let adapter = Adapter::<Cpu>::new(config, &layers("model"), 0, &Default::default()).unwrap();
    let count = adapter.parameters();
    adapter.with_factors(floats(
        (0..count).map(|index| index as f32).collect(),
        [count],
        DType::F32,
        &Default::default(),
    ))
}

fn load(folder: &Path, layers: &[LinearShape]) -> Result<Adapter<Cpu>, Error> {
    Adapter::load(folder, layers, &Default::default())
}

fn saved_with(key: &str, value: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    counting(LoraConfig::new(2)).save(folder.path(), "base").unwrap();
    let path = folder.path().join("adapter_config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config[key] = value;
    std::fs::write(path, config.to_string()).unwrap();
    folder
}

#[test]
fn targets_match_whole_parts_of_a_name() {
    let select = |words| targets(words).select(&layers("model"));
    assert_eq!(select(&["All-Linear"]).unwrap(), [true; 4]);
    assert_eq!(select(&["q_proj,absent"]).unwrap(), [true, false, true, false]);
    assert_eq!(select(&["1.mlp.up_proj", "model.layers.0.attn.q_proj"]).unwrap(), [true, false, false, true]);
    assert_eq!(select(&[r".*\.0\..*"]).unwrap(), [true, true, false, false]);
    assert_eq!(targets(&["q_proj, absent"]).unmatched(&layers("model")), ["absent"]);
    for words in [&["proj"], &["q_pro."], &["(q_proj)"]] {
        assert!(select(words).unwrap_err().to_string().ends_with("this model has q_proj, up_proj"));
    }
    assert!(matches!(select(&["a)|(b"]), Err(Error::Pattern { .. })));
}

#[test]
fn bad_settings_are_refused() {
    let good = || LoraConfig::new(4);
    let bad =
        [LoraConfig::new(0), LoraConfig::new(5000), good().with_alpha(f64::NAN), good().with_alpha(0.0)];
    for config in bad
        .into_iter()
        .chain([1.0, 0.999_999_999, -0.1, f64::NAN].map(|dropout| good().with_dropout(dropout)))
    {
        assert!(matches!(config.validate(), Err(Error::Setting { .. })), "{config:?}");
    }
}

#[test]
fn a_new_adapter_has_a_seeded_a_and_a_zero_b() {
    let new = |seed| {
        to_floats(
            Adapter::<Cpu>::new(LoraConfig::new(2), &layers("model"), seed, &Default::default())
                .unwrap()
                .factors()
                .clone(),
        )
    };
    let values = new(1);
    assert_eq!(values.len(), 2 * 2 * (6 + 4 + 3 + 4));
    assert!(values[..8].iter().all(|a| *a != 0.0 && a.abs() <= 0.5) && values[8..20] == [0.0; 12]);
    assert!(values == new(1) && values != new(2));
}

#[test]
fn files_hold_pefts_names_and_orientation() {
    let folder = saved_with("revision", json!("main"));
    let mut file = TensorFile::open(&folder.path().join("adapter_model.safetensors")).unwrap();
    let b = file.read("base_model.model.model.layers.0.attn.q_proj.lora_B.weight").unwrap();
    assert_eq!(
        (b.shape.to_vec(), &b.as_slice::<f32>().unwrap()[..4]),
        (vec![6, 2], &[8.0, 14.0, 9.0, 15.0][..])
    );
}

#[test]
fn every_setting_survives_saving_under_either_spelling() {
    let mut config = LoraConfig::new(4)
        .with_alpha(1.5)
        .with_dropout(0.1)
        .with_targets(targets(&["q_proj", "1.mlp.up_proj"]));
    config.rank_stabilized = true;
    config.rank_patterns = vec![(r"1\.attn\..*".into(), 1), ("q_proj".into(), 9)];
    config.alpha_patterns = vec![("up_proj".into(), 8.0)];
    let (adapter, folder) = (counting(config.clone()), tempfile::tempdir().unwrap());
    let sizes: Vec<_> =
        (0..4).map(|layer| adapter.low_rank(layer).map(|own| (own.rank, own.scale))).collect();
    assert_eq!(sizes, [Some((9, 0.5)), None, Some((1, 1.5)), Some((4, 4.0))]);
    adapter.save(folder.path(), "base").unwrap();
    for prefix in ["model", "model.language_model"] {
        let loaded = load(folder.path(), &layers(prefix)).unwrap();
        assert_eq!(
            (loaded.config(), to_floats(loaded.factors().clone())),
            (&config, to_floats(adapter.factors().clone()))
        );
    }
}

#[test]
fn a_setting_that_would_change_the_result_is_refused_by_name() {
    let settings = [
        ("bias", json!("all")),
        ("layer_replication", json!([[0, 1]])),
        ("init_lora_weights", json!("pissa")),
    ];
    for (key, value) in
        settings.into_iter().chain([("peft_type", json!("IA3")), ("not_yet_invented", json!(true))])
    {
        let error = load(saved_with(key, value).path(), &layers("model")).unwrap_err();
        assert!(matches!(&error, Error::Unsupported { setting, .. } if setting == key), "{error}");
    }
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    let (folder, ours) = (saved_with("revision", json!(null)), layers("model"));
    let (mut wider, mut deeper) = (ours.clone(), ours.clone());
    wider[2].dims[1] += 1;
    deeper.push(LinearShape::new("model.layers.2.attn.q_proj", [6, 4]));
    for (layers, fault) in [
        (&wider[..], "has shape"),
        (&deeper, "is missing"),
        (&ours[..2], "fits no"),
        (&layers("other"), "is missing"),
    ] {
        assert!(load(folder.path(), layers).unwrap_err().to_string().contains(fault), "{fault}");
    }
}

#[test]
fn a_nan_is_never_saved() {
    let (adapter, folder) = (counting(LoraConfig::new(2)), tempfile::tempdir().unwrap());
    let spoiled = adapter.with_factors(adapter.factors().clone() / 0.0);
    assert!(matches!(spoiled.save(folder.path(), "base"), Err(Error::NotFinite { .. })));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_saved_adapter_merges_as_the_scaled_product_of_its_factors() {
    let folder = tempfile::tempdir().unwrap();
    counting(LoraConfig::new(2).with_targets(targets(&["up_proj"]))).save(folder.path(), "base").unwrap();
    let mut saved = SavedAdapter::open(folder.path(), &layers("model")).unwrap();
    assert!(saved.changes(2).unwrap().is_empty());
    // The second adapted layer's `A` counts from 14 to 21, and its `Bᵀ` from 22 to 27.
    let mut row = [0.5; 4];
    saved.changes(3).unwrap()[0].merge_row(1, &mut row);
    assert_eq!(row, [14.0, 15.0, 16.0, 17.0].map(|a| 0.5 + 2.0 * (23.0 * a + 26.0 * (a + 4.0))));
}
