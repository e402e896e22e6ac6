//! The model card. It names no local path, and whatever a user wrote appears in it as code.

use std::path::Path;

use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::base_name::BaseName;
use super::bundle::{ADAPTER_CONFIG, Bundle, CONFIG, Kind};
use super::origin::{RunFiles, Stage};
use crate::config::has_option;
use crate::run::output::OWN_METHOD;
use crate::text::grouped;
use crate::{Error, Method, MethodOptions, Result, TrainingMethod};

const MARK: &str =
    "<!-- temper rewrites this card at each upload. Delete this line to keep your changes. -->";
const TRAINING: &str = "## Training";
/// The metadata that a new card replaces. The rest, such as a licence chosen on the Hub, is kept.
const OWN_KEYS: [&str; 6] =
    ["library_name", "pipeline_tag", "base_model", "base_model_relation", "datasets", "tags"];
/// The settings worth showing. Those of methods are shown only for a method that reads them.
const SETTINGS: [&str; 19] = [
    "quantization",
    "dtype",
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "use_dora",
    "use_rslora",
    "learning_rate",
    "lr_scheduler_type",
    "optim",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_length",
    "packing",
    "seed",
    "beta",
    "loss_type",
    "num_generations",
];

pub(super) struct Card<'a> {
    /// The repository's `owner/name`.
    pub name: &'a str,
    pub bundle: &'a Bundle,
    pub run: Option<&'a RunFiles>,
    pub cache: &'a Path,
}

impl Card<'_> {
    /// The card to put in place of `earlier`, or none if that one is somebody's own work, or tells of
    /// a run where this one cannot.
    pub fn over(&self, earlier: &str) -> Result<Option<String>> {
        let Some(mut metadata) = replaceable(earlier) else { return Ok(None) };
        if self.run.is_none() && earlier.lines().any(|line| line == TRAINING) {
            return Ok(None);
        }
        let (adapter, record) = (self.bundle.json(ADAPTER_CONFIG)?, self.bundle.json("temper.json")?);
        let settings = self.run.map_or(&Value::Null, |run| &run.settings);
        let base =
            settings["model"].as_str().or(adapter["base_model_name_or_path"].as_str()).map(BaseName::of);
        let method = method_of(settings);
        let (datasets, has_local_data) = self.run.map(|run| run.datasets(self.cache)).unwrap_or_default();

        let (what, library, relation) = match self.bundle.kind {
            Kind::Adapter => ("A LoRA adapter", "peft", "adapter"),
            Kind::Gguf if self.bundle.is_gguf_adapter() => ("A LoRA adapter in GGUF", "gguf", "adapter"),
            Kind::Gguf => ("A model in GGUF", "gguf", "finetune"),
            Kind::Model if self.bundle.json(CONFIG)?["quantization_config"].is_object() => {
                ("A quantised model", "transformers", "finetune")
            }
            Kind::Model => ("A model", "transformers", "finetune"),
        };
        metadata.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
        metadata.insert("library_name".into(), library.into());
        metadata.insert("pipeline_tag".into(), "text-generation".into());
        if let Some(BaseName::Hub(name)) = &base {
            metadata.extend([
                ("base_model".into(), json!(name)),
                ("base_model_relation".into(), json!(relation)),
            ]);
        }
        metadata.extend((!datasets.is_empty()).then(|| ("datasets".into(), json!(datasets))));
        metadata.insert("tags".into(), ["temper"].into_iter().chain(method).collect());
        let metadata =
            serde_norway::to_string(&metadata).map_err(|cause| Error::Misuse(cause.to_string()))?;

        let mut summary = what.to_owned();
        summary.extend(base.as_ref().map(|base| format!(" based on {}", mention(base))));
        let how =
            built_in_method(settings).map(|method| method.description().to_owned()).or(method.map(code));
        summary.extend(how.map(|how| format!(", trained with temper by {how}")));
        let title = self.name.rsplit('/').next().unwrap_or_default().replace('_', "\\_");
        let mut parts = vec![format!("---\n{metadata}---"), MARK.into(), format!("# {title}"), summary + "."];
        let system_prompt = settings["system_prompt"].as_str().or(record["system_prompt"].as_str());
        parts.extend(self.usage(base.as_ref(), system_prompt, &record["quantization"]));
        parts.extend(self.bundle.has(export::HOW_TO_LOAD_FILE).then(|| export::HOW_TO_LOAD.into()));
        if let Some(prompt) = system_prompt {
            parts.extend(["It was trained with this system prompt:".into(), block("text", prompt)]);
        }
        if let Some(run) = self.run {
            let mut data: Vec<_> =
                datasets.iter().map(|name| link(name, &format!("datasets/{name}"))).collect();
            data.extend(has_local_data.then(|| "local files".into()));
            parts.extend([TRAINING.into(), results(run, &data.join(", "))]);
            parts.extend(["## Settings".into(), settings_list(settings)]);
        }
        Ok(Some(parts.join("\n\n") + "\n"))
    }

    fn usage(
        &self,
        base: Option<&BaseName>,
        system_prompt: Option<&str>,
        quantization: &Value,
    ) -> [String; 2] {
        let name = self.name;
        let loading = match (self.bundle.kind, base) {
            (Kind::Gguf, _) if self.bundle.is_gguf_adapter() => {
                return ["## Use".into(), block("sh", "llama-cli --model BASE.gguf --lora ADAPTER.gguf")];
            }
            (Kind::Gguf, _) => return ["## Use".into(), block("sh", &format!("llama-cli -hf {name}"))],
            (Kind::Model, _) => {
                format!(
                    "from transformers import pipeline\n\nchat = pipeline(\"text-generation\", \"{name}\")"
                )
            }
            (Kind::Adapter, _) => {
                let (base, remark) = match base {
                    Some(BaseName::Hub(base)) => (base.as_str(), ""),
                    _ => ("BASE_MODEL", "  # your copy of the base model"),
                };
                // An adapter fits the weights that it was trained on, and may answer far worse on others.
                let held = match quantization.as_str() {
                    Some("nf4") => {
                        "load_in_4bit=True, bnb_4bit_quant_type=\"nf4\", bnb_4bit_use_double_quant=True"
                    }
                    Some("int8") => "load_in_8bit=True",
                    _ => "",
                };
                let (class, option) = match held {
                    "" => ("", String::new()),
                    _ => {
                        ("BitsAndBytesConfig, ", format!(", quantization_config=BitsAndBytesConfig({held})"))
                    }
                };
                format!(
                    "from transformers import AutoModelForCausalLM, {class}pipeline\n\n\
                     model = AutoModelForCausalLM.from_pretrained(\"{base}\"{option}){remark}\n\
                     model.load_adapter(\"{name}\")\n\
                     chat = pipeline(\"text-generation\", model, tokenizer=\"{name}\")"
                )
            }
        };
        // A JSON string is a Python string too.
        let turn = |role: &str, text: &str| format!("{{\"role\": \"{role}\", \"content\": {}}}", json!(text));
        let system = system_prompt.map(|text| turn("system", text) + ", ").unwrap_or_default();
        let asking = format!(
            "reply = chat([{system}{}], max_new_tokens=64)\nprint(reply[0][\"generated_text\"][-1][\"content\"])",
            turn("user", "Hello!")
        );
        ["## Use".into(), block("python", &format!("{loading}\n{asking}"))]
    }
}

/// The metadata of a card that temper wrote, or that has nothing else.
fn replaceable(card: &str) -> Option<Map<String, Value>> {
    let card = card.trim_start_matches('\u{feff}').replace("\r\n", "\n") + "\n";
    let split = card.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---\n"));
    let (metadata, text) = split.unwrap_or(("", &card));
    if !text.trim().is_empty() && !text.lines().any(|line| line == MARK) {
        return None;
    }
    if metadata.trim().is_empty() {
        Some(Map::new())
    } else {
        serde_json::from_value(crate::config::sources::yaml::parse(metadata).ok()?).ok()
    }
}

fn results(RunFiles { settings, stage }: &RunFiles, data: &str) -> String {
    let resolved = &settings["resolved"];
    let count = |key: &str| grouped(resolved[key].as_u64().unwrap_or(0));
    let mut lines = vec![format!(
        "Data: {} examples, {} tokens, from {data}",
        count("train_examples"),
        count("train_tokens")
    )];
    if settings["use_agentic"] == true {
        lines.push("The data is synthetic: a model wrote and scored it".into());
    }
    match stage {
        Stage::Checkpoint(step) => {
            lines.push(format!("A checkpoint at step {} of {}", grouped(*step), count("steps")))
        }
        Stage::Finished(report) => {
            let from = (report.adapter_step != report.steps)
                .then(|| format!("; these weights are from step {}", grouped(report.adapter_step)));
            lines.push(format!("Steps: {}{}", grouped(report.steps), from.unwrap_or_default()));
            lines.push(format!("Mean training loss: {:.4}", report.train_loss));
            lines.extend(report.evaluation.iter().map(|it| {
                format!("The adapter on held-out data: {}", code(&it.to_string().replace('\n', "; ")))
            }));
        }
    }
    lines.extend(resolved["temper_version"].as_str().map(|version| format!("temper {}", code(version))));
    list(lines)
}

fn method_of(settings: &Value) -> Option<&str> {
    settings["resolved"][OWN_METHOD]["name"].as_str().or(settings["method"].as_str())
}

fn built_in_method(settings: &Value) -> Option<Box<dyn TrainingMethod>> {
    Method::from_str(method_of(settings)?, false).ok().map(Method::implementation)
}

fn settings_list(settings: &Value) -> String {
    let method = built_in_method(settings);
    let applies = |option: String| {
        !has_option::<MethodOptions>(&option)
            || method.as_ref().is_some_and(|method| method.uses_option(&option))
    };
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    list(SETTINGS.into_iter().filter(|name| applies(name.replace('_', "-"))).filter_map(|name| {
        let text = match settings["resolved"].get(name).unwrap_or(&settings[name]) {
            Value::Null | Value::Bool(false) => return None,
            Value::Array(values) => values.iter().map(word).collect::<Vec<_>>().join(" "),
            value => word(value),
        };
        Some(format!("{}: {}", name.replace('_', "-"), code(&text)))
    }))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("- {item}")).collect::<Vec<_>>().join("\n")
}

fn mention(base: &BaseName) -> String {
    match base {
        BaseName::Hub(name) => link(name, name),
        BaseName::Local(name) => format!("a local model, {}", code(name)),
    }
}

/// `page` is made of a checked Hub name.
fn link(text: &str, page: &str) -> String {
    format!("[{}](https://huggingface.co/{page})", code(text))
}

/// At least `least` backticks, and more than `text` has in a row, so that nothing in it ends the code.
fn fence(text: &str, least: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

fn code(text: &str) -> String {
    let (line, fence) = (text.replace(char::is_control, " "), fence(text, 1));
    let pad = if line.is_empty() || line.contains('`') { " " } else { "" };
    format!("{fence}{pad}{line}{pad}{fence}")
}

fn block(language: &str, text: &str) -> String {
    let fence = fence(text, 3);
    format!("{fence}{language}\n{text}\n{fence}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_end_its_code() {
        assert_eq!(code("a\n# b"), "`a # b`");
        assert_eq!(code("`<img>``"), "``` `<img>`` ```");
        assert_eq!(block("text", "````\n<img>"), "`````text\n````\n<img>\n`````");
    }

    #[test]
    fn only_temper_s_cards_and_empty_ones_are_replaced() {
        let licence = json!({"license": "mit"}).as_object().cloned();
        assert_eq!(replaceable(""), Some(Map::new()));
        assert_eq!(replaceable("---\r\nlicense: mit\r\n---"), licence);
        assert_eq!(replaceable(&format!("---\nlicense: mit\n---\n\n{MARK}\n\n# Model\n")), licence);
        for own in ["# Mine", "---\nlicense: mit\n---\nMine", "---\n[unclosed\n---\n"] {
            assert_eq!(replaceable(own), None, "{own}");
        }
    }
}
