//! PEFT's `adapter_config.json` and `adapter_model.safetensors`.

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::TensorData;
use burn::tensor::backend::Backend;
use kernels::to_floats;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tensor_file::TensorFile;

use crate::adapter::{Layout, Slot};
use crate::{Adapter, Error, LinearShape, LoraConfig, Targets};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// Settings that say nothing about what a saved adapter computes.
const INERT: [&str; 14] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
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
];

/// Settings that take layers away from the targets. The file's tensors say which are left.
const NARROWING: [&str; 2] = ["exclude_modules", "layers_to_transform"];

/// Initialisations that leave the base weights alone. The others change them, and the adapter then
/// fits only the changed ones.
const HARMLESS_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

fn tensor_names(layer: &LinearShape) -> [String; 2] {
    ["A", "B"].map(|factor| format!("base_model.model.{}.lora_{factor}.weight", layer.name))
}

/// A model that wraps its text layers spells their names with `language_model`, or without,
/// depending on the class that loaded it.
fn spelling_aside(name: &str) -> String {
    name.replacen("model.language_model.", "model.", 1)
}

fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    (0..columns).flat_map(|column| (0..rows).map(move |row| values[row * columns + column])).collect()
}

fn is_unset(value: &Value) -> bool {
    [json!(null), json!(false), json!({}), json!([]), json!("none")].contains(value)
}

/// The settings not yet read.
struct Settings<'a> {
    path: &'a Path,
    rest: Map<String, Value>,
}

impl<'a> Settings<'a> {
    fn open(path: &'a Path) -> Result<Self, Error> {
        let fault = |cause: String| Error::Config { path: path.into(), cause };
        if path.metadata().is_ok_and(|file| file.len() > MAX_CONFIG_BYTES) {
            return Err(fault(format!("it is larger than {MAX_CONFIG_BYTES} bytes")));
        }
        let text = std::fs::read_to_string(path).map_err(|cause| fault(cause.to_string()))?;
        let rest = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        Ok(Self { path, rest: rest.map_err(|cause| fault(format!("it is not a JSON object: {cause}")))? })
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

    fn unsupported(&self, setting: &str, value: &Value) -> Error {
        Error::Unsupported { path: self.path.into(), setting: setting.into(), value: value.to_string() }
    }

    /// Reads the settings that temper implements, and refuses any other that is switched on.
    fn into_config(mut self) -> Result<LoraConfig, Error> {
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
        self.rest.remove("target_modules");
        let is_known = |key: &str| INERT.contains(&key) || NARROWING.contains(&key);
        match self.rest.iter().find(|(key, value)| !is_known(key) && !is_unset(value)) {
            Some((key, value)) => Err(self.unsupported(key, value)),
            None => Ok(config),
        }
    }

    /// The targets, unless only the tensors can tell.
    fn targets(&self) -> Option<Targets> {
        let narrows = |key: &&str| self.rest.get(*key).is_some_and(|value| !is_unset(value));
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

impl<B: Backend> Adapter<B> {
    /// Reads the adapter that PEFT or [`save`](Self::save) wrote to `folder`, for a model with `layers`.
    pub fn load(folder: &Path, layers: &[LinearShape], device: &B::Device) -> Result<Self, Error> {
        let config_path = folder.join(CONFIG_FILE);
        if !config_path.exists() {
            return Err(Error::NotAnAdapter { folder: folder.into() });
        }
        let settings = Settings::open(&config_path)?;
        let targets = settings.targets();
        let config = settings.into_config()?;
        let mut file = TensorFile::open(&folder.join(WEIGHTS_FILE))?;
        let mut unread: BTreeMap<_, _> =
            file.names().into_iter().map(|name| (spelling_aside(&name), name)).collect();

        let is_stored = |layer: &&LinearShape| unread.contains_key(&spelling_aside(&tensor_names(layer)[0]));
        let stored =
            Targets::Names(layers.iter().filter(is_stored).map(|layer| layer.name.clone()).collect());
        let targets = targets.filter(|targets| targets.select(layers).is_ok()).unwrap_or(stored);
        if targets == Targets::Names(Vec::new()) {
            let name = unread.pop_first().map(|(_, name)| name).unwrap_or_default();
            return Err(Error::Mismatch { path: file.path().into(), name, fault: "fits no layer".into() });
        }
        let layout = Layout::new(config.with_targets(targets), layers)?;

        let mut values = Vec::new();
        for Slot { layer, low_rank } in layout.adapted() {
            let ([outputs, inputs], [a, b]) = (layer.dims, tensor_names(layer));
            let mut read = |name: String, shape| {
                read_factor(&mut file, unread.remove(&spelling_aside(&name)).unwrap_or(name), shape)
            };
            values.extend(read(a, [low_rank.rank, inputs])?);
            values.extend(transposed(&read(b, [outputs, low_rank.rank])?, [outputs, low_rank.rank]));
        }
        if let Some((_, name)) = unread.pop_first() {
            return Err(Error::Mismatch {
                path: file.path().into(),
                name,
                fault: "fits no adapted layer".into(),
            });
        }
        Ok(Self::from_values(layout, values, device))
    }

    /// Writes PEFT's two files into `folder`, which must exist. `base_model` is recorded as the
    /// model that it belongs to. A NaN or an infinity is never written.
    pub fn save(&self, folder: &Path, base_model: &str) -> Result<(), Error> {
        let (values, path) = (to_floats(self.factors.clone()), folder.join(WEIGHTS_FILE));
        let mut tensors = Vec::new();
        for slot in self.layout.adapted() {
            let ([outputs, inputs], rank, [a, b]) =
                (slot.layer.dims, slot.low_rank.rank, tensor_names(&slot.layer));
            if !values[slot.a().start..slot.b().end].iter().all(|value| value.is_finite()) {
                return Err(Error::NotFinite { path, name: slot.layer.name.clone() });
            }
            tensors.push((a, TensorData::new(values[slot.a()].to_vec(), [rank, inputs])));
            tensors
                .push((b, TensorData::new(transposed(&values[slot.b()], [rank, outputs]), [outputs, rank])));
        }
        tensor_file::write(&path, &tensors)?;
        Ok(tensor_file::write_atomically(
            &folder.join(CONFIG_FILE),
            format!("{:#}\n", self.peft_config(base_model)).as_bytes(),
        )?)
    }

    /// Only settings that old releases of PEFT know too, since those refuse any other.
    fn peft_config(&self, base_model: &str) -> Value {
        let config = self.config();
        // Servers such as vLLM read alpha as an integer.
        let number = |value: f64| {
            if value.fract() == 0.0 && value < 1e15 { json!(value as u64) } else { json!(value) }
        };
        let targets = match &config.targets {
            Targets::AllLinear => json!(self.adapted_kinds()),
            Targets::Names(names) => json!(names),
            Targets::Pattern(_) => self.layout.adapted().map(|slot| slot.layer.name.as_str()).collect(),
        };
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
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
        })
    }
}

fn read_factor(file: &mut TensorFile, name: String, shape: [usize; 2]) -> Result<Vec<f32>, Error> {
    let path = file.path().to_owned();
    let fault = match file.shape(&name) {
        None => "is missing".into(),
        Some(found) if found != shape => format!("has shape {found:?}, not {shape:?}"),
        Some(_) => match file.read(&name)? {
            data if !data.dtype.is_float() => format!("has type {}", data.dtype.name()),
            data => {
                let values: Vec<f32> = data.iter().collect();
                return if values.iter().all(|value| value.is_finite()) {
                    Ok(values)
                } else {
                    Err(Error::NotFinite { path, name })
                };
            }
        },
    };
    Err(Error::Mismatch { path, name, fault })
}
