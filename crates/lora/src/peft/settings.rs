//! `adapter_config.json`.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::layout::Layout;
use crate::targets::{is_named, kinds};
use crate::{Error, KeyStyle, LayerKind, LoraConfig, Targets};

const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// Settings that say nothing about what a saved adapter computes.
const INERT: [&str; 14] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "unsloth_training_method",
];

/// Settings that take layers away from the targets. The file's tensors say which are left.
const NARROWING: [&str; 2] = ["exclude_modules", "layers_to_transform"];

/// A tower's layers can have the same short names as the text model's, and PEFT cannot wrap Gemma 4's at all.
const TOWERS: &str =
    r".*\.(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\..*";

/// Initialisations that leave the base weights alone. The others change them, and the adapter then
/// fits only the changed ones.
const HARMLESS_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The embedding and the head, as `trainable_token_indices` names them.
const TABLES: [&str; 2] = ["embed_tokens", "lm_head"];

fn is_unset(value: &Value) -> bool {
    [json!(null), json!(false), json!({}), json!([]), json!("none")].contains(value)
}

/// The settings not yet read.
pub(super) struct Settings<'a> {
    path: &'a Path,
    rest: Map<String, Value>,
}

impl<'a> Settings<'a> {
    pub fn open(path: &'a Path) -> Result<Self, Error> {
        match tensor_file::read_json(path, MAX_CONFIG_BYTES) {
            Ok(rest) => Ok(Self { path, rest }),
            Err(cause) => Err(Error::Config { path: path.into(), cause: cause.to_string() }),
        }
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Error> {
        serde_json::from_value(self.rest.remove(key).unwrap_or_default())
            .map_err(|cause| Error::Config { path: self.path.into(), cause: format!("`{key}`: {cause}") })
    }

    fn patterns<T: DeserializeOwned>(&mut self, key: &str) -> Result<Vec<(String, T)>, Error> {
        let mut patterns = Self { path: self.path, rest: self.take(key)?.unwrap_or_default() };
        let keys: Vec<String> = patterns.rest.keys().cloned().collect();
        keys.into_iter()
            .filter_map(|key| patterns.take(&key).transpose().map(|value| Ok((key, value?))))
            .collect()
    }

    /// The trained tokens of each of [`TABLES`]. A bare list is for the first.
    fn tokens(&mut self) -> Result<[Vec<u32>; 2], Error> {
        const KEY: &str = "trainable_token_indices";
        if self.rest.get(KEY).is_some_and(Value::is_array) {
            return Ok([self.take(KEY)?.unwrap_or_default(), Vec::new()]);
        }
        let mut tokens = [Vec::new(), Vec::new()];
        for (name, own) in self.patterns(KEY)? {
            let table = TABLES.iter().position(|table| is_named(&name, table));
            tokens[table.ok_or_else(|| self.unsupported(KEY, &json!(name)))?] = own;
        }
        Ok(tokens)
    }

    fn unsupported(&self, setting: &str, value: &Value) -> Error {
        Error::Unsupported { path: self.path.into(), setting: setting.into(), value: value.to_string() }
    }

    /// Reads the settings that temper implements, and refuses any other that is switched on.
    pub fn into_config(mut self) -> Result<LoraConfig, Error> {
        let kind = self.take::<Value>("peft_type")?.unwrap_or_default();
        if kind != "LORA" {
            return Err(self.unsupported("peft_type", &kind));
        }
        if let Some(init @ Value::String(_)) = self.take("init_lora_weights")?
            && !HARMLESS_INITS.iter().any(|harmless| init == *harmless)
        {
            return Err(self.unsupported("init_lora_weights", &init));
        }
        // PEFT's defaults.
        let mut config =
            LoraConfig::new(self.take("r")?.unwrap_or(8)).with_alpha(self.take("lora_alpha")?.unwrap_or(8.0));
        config.dropout = self.take("lora_dropout")?.unwrap_or(0.0);
        config.rank_stabilized = self.take("use_rslora")?.unwrap_or(false);
        config.rank_patterns = self.patterns("rank_pattern")?;
        config.alpha_patterns = self.patterns("alpha_pattern")?;
        config.decomposed = self.take("use_dora")?.unwrap_or(false);
        config.target_parameters = self.take("target_parameters")?.unwrap_or_default();
        [config.embedding_tokens, config.head_tokens] = self.tokens()?;
        config.modules_to_save = self.take("modules_to_save")?.unwrap_or_default();
        config.ensure_weight_tying = self.take("ensure_weight_tying")?.unwrap_or(false);
        // PEFT works these out again from that setting.
        self.rest.retain(|key, _| !key.ends_with("modules_to_tie"));
        self.rest.remove("target_modules");
        let is_known = |key: &str| INERT.contains(&key) || NARROWING.contains(&key);
        match self.rest.iter().find(|(key, value)| !is_known(key) && !is_unset(value)) {
            Some((key, value)) => Err(self.unsupported(key, value)),
            None => Ok(config),
        }
    }

    /// The targets, unless only the tensors can tell.
    pub fn targets(&self) -> Option<Targets> {
        let narrows =
            |key: &&str| self.rest.get(*key).is_some_and(|value| !is_unset(value) && value != TOWERS);
        if self.rest.get("target_modules").is_none_or(Value::is_null) {
            return Some(Targets::Names(Vec::new()));
        }
        match self.rest.get("target_modules").filter(|_| !NARROWING.iter().any(narrows))? {
            Value::String(all) if all.eq_ignore_ascii_case("all-linear") => Some(Targets::AllLinear),
            Value::Array(names) => names
                .iter()
                .map(|name| name.as_str().map(String::from))
                .collect::<Option<_>>()
                .map(Targets::Names),
            // Python's expressions can say more than Rust's.
            _ => None,
        }
    }
}

/// Only settings that old releases of PEFT know too, since those refuse any other, and those in use.
pub(super) fn describe(layout: &Layout, base_model: &str, task: Option<&str>) -> Value {
    let config = &layout.config;
    // Servers such as vLLM read alpha as an integer.
    let number =
        |value: f64| if value.fract() == 0.0 && value < 1e15 { json!(value as u64) } else { json!(value) };
    let modules = || layout.adapted().map(|slot| &slot.layer).filter(|layer| !layer.is_parameter());
    // A name that starts inside the wrapper's part would fit only one style.
    let spell = |name: &String| {
        let is_anchored = name.starts_with("model.") || name.contains("language_model");
        let full =
            layout.adapted().map(|slot| &slot.layer.name).find(|full| is_anchored && is_named(full, name));
        full.map_or(vec![name.clone()], |full| config.key_style.spellings(full))
    };
    let targets: Vec<String> = match &config.targets {
        Targets::AllLinear => kinds(modules()),
        Targets::Names(names) => {
            let is_used = |name: &&String| modules().any(|layer| is_named(&layer.name, name));
            names.iter().filter(is_used).flat_map(spell).collect()
        }
        Targets::Pattern(_) => modules().flat_map(|layer| config.key_style.spellings(&layer.name)).collect(),
    };
    let mut settings = json!({
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base_model,
        "inference_mode": true,
        "r": config.rank,
        "lora_alpha": number(config.alpha),
        "lora_dropout": config.dropout,
        "target_modules": targets,
        "bias": "none",
        "use_rslora": config.rank_stabilized,
        "rank_pattern": config.rank_patterns.iter().cloned().collect::<Value>(),
        "alpha_pattern": config.alpha_patterns.iter().map(|(key, alpha)| (key, number(*alpha))).collect::<Value>(),
    });
    if config.key_style != KeyStyle::Text {
        settings["exclude_modules"] = TOWERS.into();
    }
    if config.decomposed {
        settings["use_dora"] = true.into();
    }
    if !config.target_parameters.is_empty() {
        settings["target_parameters"] = config.target_parameters.iter().flat_map(spell).collect();
    }
    if !layout.rows.is_empty() {
        let name = |layer: usize| TABLES[usize::from(layout.layers[layer].kind == LayerKind::Head)];
        let tables = layout.rows.iter().map(|rows| (name(rows.layer), rows.tokens.clone()));
        settings["trainable_token_indices"] = tables.collect();
    }
    if !config.modules_to_save.is_empty() {
        // A short name could also fit a module that was not trained, such as a vision tower's norm.
        let spell = |module: &String| match TABLES.iter().find(|table| is_named(module, table)) {
            Some(table) => vec![table.to_string()],
            None => config.key_style.spellings(module),
        };
        settings["modules_to_save"] = config.modules_to_save.iter().flat_map(spell).collect();
    }
    if config.ensure_weight_tying {
        settings["ensure_weight_tying"] = true.into();
    }
    settings
}
