//! `training_config.json`: every setting of a run, which is how a later command knows the same run.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::inputs::run_files::{SETTINGS, SETTINGS_VERSION};
use crate::stored::{read_versioned, write_versioned};
use crate::{PushOptions, Result, SyntheticOptions, TrainConfig};

/// Under `resolved`: the name and the settings of a method that the user wrote.
pub(crate) const OWN_METHOD: &str = "own_method";

/// Settings that may change between one part of a run and the next. Any other counts as a
/// difference, so a new option is safe until it is listed here. Data and the starting adapter are
/// compared by content, and the length by its steps.
const FREE: &[&str] = &[
    "adapter",
    "allow_edited_reward",
    "allow_other_base",
    "cache_memory",
    "dataset",
    "dataset_cache_dir",
    "dataset_config",
    "dataset_test_split",
    "dataset_train_split",
    "ddp_timeout",
    "device",
    "early_stopping_patience",
    "early_stopping_threshold",
    "encoding",
    "eval_dataset",
    "eval_on_start",
    "eval_steps",
    "eval_strategy",
    "gradient_checkpointing",
    "ignore_columns",
    "inherit",
    "judge_concurrency",
    "judge_key_env",
    "judge_url",
    "legacy_rows",
    "local_files_only",
    "logging_dir",
    "logging_steps",
    "max_retries",
    "max_steps",
    "memory",
    "micro_batch_tokens",
    "mlp_chunk_tokens",
    "nproc_per_node",
    "num_train_epochs",
    "offload_activations",
    "offload_embeddings",
    "output_dir",
    "overwrite",
    "per_device_eval_batch_size",
    "python",
    "report_to",
    "reward_timeout",
    "run_name",
    "sample_answers",
    "save_steps",
    "save_strategy",
    "save_total_limit",
    "score",
    "shard_weights",
    "tool_timeout",
    "truncation",
    "resolved",
];

/// The settings that, with the devices, make a step's whole batch.
const BATCH: [&str; 2] = ["per_device_train_batch_size", "gradient_accumulation_steps"];

/// The settings that say where the model's weights are.
const BASE: [&str; 2] = ["model", "revision"];

/// The facts under `resolved` that are part of a run's identity, each as messages name it.
const CONTENTS: [(&str, &str); 4] = [
    (OWN_METHOD, "the method, or one of its settings,"),
    ("train_data_hash", "the training data"),
    ("eval_data_hash", "the held-out data"),
    ("starting_adapter_hash", "the starting adapter"),
];

/// A config under its options' names, and under `resolved` what was found out about the run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    fields: Map<String, Value>,
    /// The options that the run does not read. They are not stored.
    idle: Vec<String>,
}

fn fields(config: &TrainConfig) -> Map<String, Value> {
    match serde_json::to_value(config) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("a config whose paths are text is a JSON object"),
    }
}

impl Settings {
    /// `resolved` has `steps` and the [`CONTENTS`].
    pub fn new(config: &TrainConfig, resolved: Value, idle: Vec<String>) -> Self {
        let mut fields = fields(config);
        fields.insert("resolved".into(), resolved);
        // Repeating the run from this file must not move it aside, nor upload over its result.
        fields.insert("overwrite".into(), json!(false));
        fields.insert("push".into(), json!(false));
        Self { fields, idle }
    }

    /// The config that they describe, unless the file was edited out of shape.
    pub fn config(self) -> Option<TrainConfig> {
        serde_json::from_value(self.fields.into()).ok()
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(SETTINGS);
        path.exists()
            .then(|| read_versioned(&path, SETTINGS_VERSION).map(|fields| Self { fields, idle: Vec::new() }))
            .transpose()
    }

    /// Writes them with `more` facts, which are for people to read.
    pub fn write(&self, folder: &Path, more: Value) -> Result<()> {
        let mut fields = self.fields.clone();
        // It is leave for one edit, and not for the next.
        fields.insert("allow_edited_reward".into(), json!(false));
        if let (Some(Value::Object(resolved)), Value::Object(more)) = (fields.get_mut("resolved"), more) {
            resolved.extend(more);
        }
        write_versioned(&folder.join(SETTINGS), SETTINGS_VERSION, &fields)
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// Null if there is no such option.
    pub fn get(&self, option: &str) -> &Value {
        self.fields.get(option).unwrap_or(&Value::Null)
    }

    fn resolved(&self, name: &str) -> &Value {
        self.fields.get("resolved").map_or(&Value::Null, |resolved| &resolved[name])
    }

    pub fn steps(&self) -> u64 {
        self.resolved("steps").as_u64().unwrap_or(0)
    }

    fn devices(&self) -> u64 {
        self.resolved("devices").as_u64().unwrap_or(1)
    }

    fn whole_batch(&self) -> u64 {
        BATCH.iter().filter_map(|name| self.get(name).as_u64()).fold(self.devices(), u64::saturating_mul)
    }

    pub fn stops_early_as(&self, other: &Self) -> bool {
        ["early_stopping_patience", "early_stopping_threshold"]
            .iter()
            .all(|name| self.fields.get(*name) == other.fields.get(*name))
    }

    /// A run from before `legacy_rows` has hashes of tokens that some files no longer give, since they were
    /// misread then. If `files` are the same rows, untouched since that run began, it takes `new`'s hashes.
    pub fn accept_new_reading(&mut self, new: &Self, folder: &Path, files: &[&Path]) -> bool {
        const HASHES: [&str; 2] = ["train_data_hash", "eval_data_hash"];
        let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let began = modified(&folder.join(SETTINGS));
        let is_accepted = self.get("legacy_rows").is_null()
            && HASHES.iter().any(|name| self.resolved(name) != new.resolved(name))
            && ["dataset", "eval_dataset"].iter().all(|name| self.get(name) == new.get(name))
            && ["train_rows", "eval_rows"].iter().all(|name| self.resolved(name) == new.resolved(name))
            && files.iter().all(|file| modified(file).is_some_and(|time| Some(time) < began));
        if let Some(resolved) = self.fields.get_mut("resolved").filter(|_| is_accepted) {
            HASHES.iter().for_each(|name| resolved[name] = new.resolved(name).clone());
        }
        is_accepted
    }

    /// What makes `new` another run than this one. More steps do not. Where `is_same_base` is unknown, the
    /// models are compared by name.
    pub fn differences(&self, new: &Self, is_same_base: Option<bool>) -> Vec<String> {
        // An option that is newer than the stored run had its default then.
        let (defaults, mut differences) = (fields(&TrainConfig::default()), Vec::new());
        let shown = |value: &Value| if value.is_null() { "not set".into() } else { value.to_string() };
        // How the data was made, and where the result goes, are no part of the training.
        let around = [json!(SyntheticOptions::default()), json!(PushOptions::default())];
        let has_moved = self.devices() != new.devices();
        if has_moved && self.whole_batch() != new.whole_batch() {
            differences.push(format!(
                "a step had {} examples on {} device(s), and now has {} on {}; make them equal with \
                 --gradient-accumulation-steps or --per-device-train-batch-size",
                self.whole_batch(),
                self.devices(),
                new.whole_batch(),
                new.devices()
            ));
        }
        let is_free = |name: &str| {
            FREE.contains(&name)
                || has_moved && BATCH.contains(&name)
                || new.idle.iter().any(|idle| idle == name)
                || around.iter().any(|group| group.get(name).is_some())
                || is_same_base == Some(true) && BASE.contains(&name)
        };
        for (name, value) in new.fields.iter().filter(|(name, _)| !is_free(name)) {
            let old = self.fields.get(name).or(defaults.get(name)).unwrap_or(&Value::Null);
            if old != value {
                differences.push(format!(
                    "--{} was {}, and is now {}",
                    name.replace('_', "-"),
                    shown(old),
                    shown(value)
                ));
            }
        }
        let changed = CONTENTS.iter().filter(|(name, _)| self.resolved(name) != new.resolved(name));
        differences.extend(changed.map(|(_, what)| format!("{what} has changed")));
        if is_same_base == Some(false) {
            differences
                .push("the model's weights have changed; if that is meant, add --allow-other-base".into());
        } else if is_same_base.is_none() && BASE.iter().any(|name| self.get(name) != new.get(name)) {
            differences.push("if the same weights have only moved, add --allow-other-base".into());
        }
        // Earlier runs have no such hashes.
        let [old, now] = [self, new].map(|settings| settings.resolved("reward_script_hashes"));
        let names_same = |name: &&str| self.fields.get(*name).is_none_or(|old| old == new.get(name));
        let is_edited = ["reward_command", "reward_funcs", "tools", "environment"].iter().all(names_same)
            && !old.is_null()
            && old != now;
        if is_edited && *new.get("allow_edited_reward") != true {
            differences.push(
                "a script of its rewards or tools has changed; if the run should go on with it, add --allow-edited-reward".into(),
            );
        }
        if new.steps() < self.steps() {
            differences.push(format!("it had {} steps, and now has only {}", self.steps(), new.steps()));
        }
        differences
    }
}
