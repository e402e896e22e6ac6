//! The files beside the weights.

use std::fs;

use serde_json::{Value, json};

use crate::chat::{TEMPLATES, TOKENIZER, TOKENIZER_CONFIG};
use crate::config::read_json;
use crate::job::Job;
use crate::{Error, Format, Result};

/// The file of a merged folder that says [`HOW_TO_LOAD`].
pub const HOW_TO_LOAD_FILE: &str = "HOW_TO_LOAD.md";
/// What a reader must know of a merged model whose adapter was trained on NF4.
pub const HOW_TO_LOAD: &str = "Load these weights as they are, in 16 bits. They are NF4 values plus a small trained \
    change, so quantising them to NF4 again (`load_in_4bit=True` in transformers, or `--quantization bitsandbytes` in \
    vLLM) rounds the fine-tune away. For four bits, use `temper export --format nf4` or `--format gguf`, or load the \
    adapter over its base model.";

const GENERATION: &str = "generation_config.json";
/// What a vision tower's processor needs, and the terms that the model came under.
/// `hub` fetches the same names.
const CARRIED: [&str; 7] = [
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
    "USE_POLICY.md",
];

/// `dtype` is torch's name for the type of the floats.
pub(super) fn write(job: &mut Job<'_>, dtype: &str) -> Result<()> {
    job.save_tokenizer()?;
    for name in [TOKENIZER, TOKENIZER_CONFIG].into_iter().chain(TEMPLATES) {
        if job.staging.scratch().join(name).exists() {
            job.staging.add(name);
        }
    }
    for name in CARRIED {
        let path = job.export.model.join(name);
        if path.is_file() {
            job.staging.write(name, fs::read(&path).map_err(Error::at(&path))?)?;
        }
    }
    job.staging.write(GENERATION, format!("{:#}\n", generation_config(job)?))?;
    if job.export.format == Format::Merged
        && job.is_fine_tuned()
        && job.weights.is_on_nf4_grid(job.weights.recipe.base)
    {
        job.staging.write(HOW_TO_LOAD_FILE, format!("# Loading this model\n\n{HOW_TO_LOAD}\n"))?;
    }
    // No loader takes a folder for a model without this, so it comes last.
    job.staging.write("config.json", format!("{:#}\n", config(job, dtype)))
}

fn generation_config(job: &Job<'_>) -> Result<Value> {
    let path = job.export.model.join(GENERATION);
    let mut settings = if path.exists() {
        read_json(&path)?
    } else {
        let own = ["bos_token_id", "pad_token_id"].map(|key| (key, job.weights.config.text()[key].clone()));
        own.into_iter().filter(|(_, token)| !token.is_null()).collect()
    };
    // With this mark, transformers may replace these settings by those of `config.json`.
    settings.as_object_mut().and_then(|settings| settings.shift_remove("_from_model_config"));
    match &job.stop_tokens()[..] {
        [] => {}
        [only] => settings["eos_token_id"] = json!(only),
        several => settings["eos_token_id"] = json!(several),
    }
    Ok(settings)
}

fn config(job: &Job<'_>, dtype: &str) -> Value {
    let revise = |settings: &mut Value| {
        let Some(settings) = settings.as_object_mut() else { return };
        if !super::keeps_mxfp4(job) {
            settings.shift_remove("quantization_config");
        }
        for (key, value) in settings {
            match key.as_str() {
                "dtype" | "torch_dtype" => *value = dtype.into(),
                "tie_word_embeddings" if !job.weights.is_tied => *value = false.into(),
                "vocab_size" => *value = job.weights.config.model.vocabulary.into(),
                _ => {}
            }
        }
    };
    let mut config = job.weights.config.json.clone();
    if job.weights.config.model.tied_head && !job.weights.is_tied {
        // Some families tie unless they are told not to.
        config["tie_word_embeddings"] = false.into();
        if let Some(text) = config.get_mut("text_config").filter(|text| text.is_object()) {
            text["tie_word_embeddings"] = false.into();
        }
    }
    revise(&mut config);
    for part in ["text_config", "vision_config"] {
        config.get_mut(part).map(revise);
    }
    if config.get("torch_dtype").is_none() {
        config["dtype"] = dtype.into();
    }
    job.export.settings.iter().for_each(|(key, value)| config[key] = value.clone());
    if job.export.adapter.is_some() {
        config["temper_merged"] = true.into();
    }
    if job.export.format == Format::Nf4 {
        // The mark says not to quantise it again, and this is quantised.
        config.as_object_mut().and_then(|config| config.shift_remove("temper_merged"));
        let skipped =
            [vec![job.weights.config.model.head.name.as_str()], models::auxiliary_modules()].concat();
        config["quantization_config"] = json!({
            "quant_method": "bitsandbytes",
            "load_in_4bit": true,
            "load_in_8bit": false,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": true,
            "bnb_4bit_compute_dtype": dtype,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": skipped,
        });
    }
    config
}
