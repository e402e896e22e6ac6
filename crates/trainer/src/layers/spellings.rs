//! How scripts over the Python stack spell the settings.

use std::ffi::OsString;

use clap::Arg;

use super::{Entry, normalised};
use crate::{Error, Event, Result};

/// The variables that `--from-env` reads without a `TEMPER_` before them.
pub(super) const ENVIRONMENT_NAMES: [&str; 32] = [
    "BASE_MODEL",
    "BATCH_SIZE",
    "BF16",
    "EPOCHS",
    "EVAL_BATCH_SIZE",
    "EVAL_STEPS",
    "FP16",
    "GRAD_ACCUM",
    "LEARNING_RATE",
    "LOCAL_FILES_ONLY",
    "LOGGING_STEPS",
    "LORA_ALPHA",
    "LORA_DROPOUT",
    "LORA_R",
    "LORA_TARGET_MODULES",
    "MAX_LENGTH",
    "MAX_SEQ_LEN",
    "MAX_STEPS",
    "NUM_EPOCHS",
    "OUTPUT_DIR",
    "OUTPUT_NAME",
    "PER_DEVICE_EVAL_BATCH",
    "PER_DEVICE_TRAIN_BATCH",
    "SAVE_STEPS",
    "SAVE_STRATEGY",
    "SEED",
    "SFT_DIR",
    "TRAIN_LIMIT",
    "TRAIN_SEED",
    "USE_4BIT",
    "WARMUP_RATIO",
    "WEIGHT_DECAY",
];

const SYNONYMS: [(&str, &str); 14] = [
    ("activation-checkpointing", "gradient-checkpointing"),
    ("base-model", "model"),
    ("dataset-name", "dataset"),
    ("eval-batch-size", "per-device-eval-batch-size"),
    ("grad-accum", "gradient-accumulation-steps"),
    ("max-seq-len", "max-length"),
    ("max-seq-length", "max-length"),
    ("num-epochs", "num-train-epochs"),
    ("per-device-eval-batch", "per-device-eval-batch-size"),
    ("per-device-train-batch", "per-device-train-batch-size"),
    ("sft-dir", "dataset"),
    ("target-modules", "lora-target-modules"),
    ("torch-dtype", "dtype"),
    ("train-seed", "seed"),
];

/// A boolean that stands for a choice: its name, the option, and the values when on and when off.
const SWITCHES: [(&str, &str, &str, Option<&str>); 7] = [
    ("bf16", "dtype", "bf16", Some("f32")),
    ("fp16", "dtype", "f16", None),
    ("use-4bit", "quantization", "nf4", Some("none")),
    ("load-in-4bit", "quantization", "nf4", Some("none")),
    ("no-4bit", "quantization", "none", None),
    ("load-8bit", "quantization", "int8", None),
    ("load-in-8bit", "quantization", "int8", None),
];

/// Options that tune parts of the Python stack that temper does not have. The first are booleans.
const IDLE_SWITCHES: [&str; 14] = [
    "dataloader-persistent-workers",
    "dataloader-pin-memory",
    "ddp-find-unused-parameters",
    "disable-tqdm",
    "group-by-length",
    "no-compile",
    "overwrite-output-dir",
    "padding-free",
    "remove-unused-columns",
    "tf32",
    "torch-compile",
    "trust-remote-code",
    "use-liger-kernel",
    "use-peft",
];
const IDLE_OPTIONS: [&str; 6] = [
    "attn-implementation",
    "dataloader-num-workers",
    "dataloader-prefetch-factor",
    "dataset-num-proc",
    "device-map",
    "gradient-checkpointing-kwargs",
];

pub(super) enum Meaning<'a> {
    /// A flag's name, with the value as it was given.
    Itself(&'a str),
    /// What a switch chooses. A choice that it implies by being off gives way to any other.
    Choice {
        option: &'static str,
        value: &'static str,
        is_implied: bool,
    },
    /// A folder inside the output folder.
    OutputName,
    Nothing {
        is_worth_saying: bool,
    },
}

fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Scripts that read `BF16` from the environment pass `fp16=not BF16`, so off means the other 16-bit type.
pub(super) fn with_other_half_type(mut entries: Vec<Entry>) -> Vec<Entry> {
    let name = |entry: &Entry| normalised(entry.key.trim_start_matches("TEMPER_"));
    let is_off = |entry: &Entry| name(entry) == "bf16" && boolean(&entry.values[0]) == Some(false);
    if !entries.iter().any(|entry| ["fp16", "dtype", "torch-dtype"].contains(&&*name(entry))) {
        for entry in entries.iter_mut().filter(|entry| is_off(entry)) {
            *entry = Entry { key: "FP16".into(), values: vec!["true".into()] };
        }
    }
    entries
}

fn is_switch(name: &str) -> bool {
    IDLE_SWITCHES.contains(&name) || SWITCHES.iter().any(|(switch, ..)| *switch == name)
}

pub(super) fn is_foreign(name: &str) -> bool {
    is_switch(name) || IDLE_OPTIONS.contains(&name) || SYNONYMS.iter().any(|(synonym, _)| *synonym == name)
}

/// `name` is spelt as a flag is, without its dashes.
pub(super) fn meaning<'a>(name: &'a str, value: &str) -> Result<Meaning<'a>, &'static str> {
    if let Some((_, option, on, off)) = SWITCHES.into_iter().find(|(switch, ..)| *switch == name) {
        let is_on = boolean(value).ok_or("it must be true or false")?;
        let choice = |value| Meaning::Choice { option, value, is_implied: !is_on };
        return Ok(if is_on {
            choice(on)
        } else {
            off.map_or(Meaning::Nothing { is_worth_saying: false }, choice)
        });
    }
    Ok(match SYNONYMS.into_iter().find(|(synonym, _)| *synonym == name) {
        Some((_, option)) => Meaning::Itself(option),
        None if is_foreign(name) => Meaning::Nothing { is_worth_saying: true },
        None if name == "output-name" => Meaning::OutputName,
        None => Meaning::Itself(name),
    })
}

/// Lets a flag be spelt with underscores, its value be negative, and its boolean be `True` or `1`.
pub fn lenient(arg: Arg) -> Arg {
    let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let spellings: Vec<String> =
        names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
    if !arg.get_action().takes_values() {
        return arg.aliases(spellings);
    }
    let arg = arg.aliases(spellings).allow_negative_numbers(true).ignore_case(true);
    if arg.get_value_parser().type_id() == clap::value_parser!(bool).type_id() {
        arg.value_parser(clap::builder::BoolishValueParser::new()).hide_possible_values(true)
    } else {
        arg
    }
}

/// Rewrites the Python stack's flags, such as `--no_4bit` and `--max_seq_len`, as temper's own.
pub fn respell_flags(
    words: impl IntoIterator<Item = OsString>,
    mut on_event: impl FnMut(Event),
) -> Result<Vec<OsString>> {
    let (mut words, mut respelt) = (words.into_iter().peekable(), Vec::<OsString>::new());
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (typed, attached) =
            flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let name = typed.replace('_', "-");
        if word == "--" {
            respelt.extend([word].into_iter().chain(words));
            break;
        } else if !is_foreign(&name) {
            respelt.push(word);
            continue;
        }
        let is_value = |next: &OsString| {
            IDLE_OPTIONS.contains(&&*name) || is_switch(&name) && next.to_str().and_then(boolean).is_some()
        };
        let value = attached.map(OsString::from).or_else(|| words.next_if(is_value));
        let text = value.as_ref().and_then(|value| value.to_str()).unwrap_or("true");
        match meaning(&name, text).map_err(|cause| Error::Setting(format!("--{typed}: {cause}")))? {
            Meaning::Itself(option) => {
                respelt.extend([format!("--{option}").into()].into_iter().chain(value))
            }
            Meaning::Choice { option, value, is_implied } => {
                let is_chosen = respelt
                    .iter()
                    .any(|word| word.as_encoded_bytes().starts_with(format!("--{option}").as_bytes()));
                respelt.extend((!is_implied || !is_chosen).then(|| format!("--{option}={value}").into()));
            }
            Meaning::Nothing { is_worth_saying: true } => {
                on_event(Event::Notice(format!("--{typed} means nothing to temper, and has no effect")))
            }
            Meaning::Nothing { .. } | Meaning::OutputName => {}
        }
    }
    Ok(respelt)
}
