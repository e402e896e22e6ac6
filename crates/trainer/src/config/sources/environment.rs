//! Settings as variables, in the environment or in a `.env` file.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::dialects::{Reading, Strength, boolean};

/// The variables that `--from-env` reads without a `TEMPER_` before them.
const NAMES: &str = "BASE_MODEL BATCH_SIZE BF16 EPOCHS EVAL_BATCH_SIZE EVAL_STEPS FP16 GRAD_ACCUM LEARNING_RATE \
                     LOCAL_FILES_ONLY LOGGING_STEPS LORA_ALPHA LORA_DROPOUT LORA_R LORA_TARGET_MODULES MAX_LENGTH \
                     MAX_SEQ_LEN MAX_STEPS NUM_EPOCHS OUTPUT_DIR OUTPUT_NAME PER_DEVICE_EVAL_BATCH \
                     PER_DEVICE_TRAIN_BATCH SAVE_STEPS SAVE_STRATEGY SEED SFT_DIR TRAIN_LIMIT TRAIN_SEED USE_4BIT \
                     WARMUP_RATIO WEIGHT_DECAY";

/// The process's variables that are settings.
pub(super) fn variables() -> Vec<(String, String)> {
    let text =
        |(key, value): (OsString, OsString)| Some((key.into_string().ok()?, value.into_string().ok()?));
    let variables: BTreeMap<_, _> = std::env::vars_os().filter_map(text).collect();
    // These are no options: the devices and the server read them for themselves.
    let is_option = |key: &str| {
        !["TEMPER_API_KEY", "TEMPER_CHECK_SECONDS", "TEMPER_CPU", "TEMPER_GPU_DISABLE", "TEMPER_KERNEL_CACHE"]
            .contains(&key)
    };
    let is_ours =
        |key: &str| key.starts_with("TEMPER_") && is_option(key) || NAMES.split(' ').any(|name| name == key);
    variables.into_iter().filter(|(key, value)| is_ours(key) && !value.is_empty()).collect()
}

/// Reads them as the scripts that use such variables do.
pub(super) fn read(variables: Vec<(String, String)>) -> Reading {
    let is_f16_off = variables
        .iter()
        .any(|(key, value)| key.to_uppercase().ends_with("FP16") && boolean(value) == Some(false));
    let mut reading = Reading::of_entries(variables.into_iter().map(|(key, value)| (key, value.into())));
    for setting in &mut reading.settings {
        match (&*setting.option, setting.values.first().map_or("", String::as_str)) {
            // They pass `fp16=not BF16`.
            ("dtype", _) if setting.strength == Strength::Off && !is_f16_off => {
                setting.values = vec!["f16".into()]
            }
            // They write 0 for "off".
            ("train-limit" | "eval-limit" | "eval-steps", "0") => setting.values.clear(),
            ("save-steps", "0") => {
                (setting.option, setting.values) = ("save-strategy".into(), vec!["no".into()])
            }
            _ => {}
        }
    }
    reading
}
