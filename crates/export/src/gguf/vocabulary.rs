//! `tokenizer.json` as llama.cpp's settings.

use std::collections::HashMap;
use std::fs;

use chat_data::SpecialTokens;
use serde_json::Value;

use super::file::Metadata;
use crate::chat::{TEMPLATES, TOKENIZER, TOKENIZER_CONFIG};
use crate::config::read_json;
use crate::job::Job;
use crate::{Error, Result};

/// The numbers are llama.cpp's.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Learnt = 1,
    Unknown = 2,
    Control = 3,
    Added = 4,
    Unused = 5,
    Byte = 6,
}

/// Each token's text and kind, by its id.
struct Tokens(Vec<(String, Kind)>);

impl Tokens {
    fn read(job: &mut Job<'_>, file: &Value) -> Result<Self> {
        let (tokenizer, model) = (job.export.tokenizer, &file["model"]);
        let mut tokens: Vec<_> =
            (0..job.weights.config.model.vocabulary).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
        let mut beyond = 0;
        let mut place =
            |id: Option<u64>, text: &str, kind| match id.and_then(|id| tokens.get_mut(id as usize)) {
                Some(token) => {
                    *token = (text.into(), if model["unk_token"] == text { Kind::Unknown } else { kind })
                }
                None => beyond += 1,
            };
        for (text, id) in model["vocab"].as_object().into_iter().flatten() {
            let is_byte = model["byte_fallback"] == true
                && text.len() == 6
                && text.starts_with("<0x")
                && text.ends_with('>');
            place(id.as_u64(), text, if is_byte { Kind::Byte } else { Kind::Learnt });
        }
        let listed = file["added_tokens"].as_array().into_iter().flatten();
        let listed: HashMap<_, _> = listed.map(|token| (token["id"].as_u64(), token)).collect();
        // The tokenizer's config may add some that the file does not list.
        for id in tokenizer.added_tokens() {
            let (decoded, own) =
                (tokenizer.decode(&[id], SpecialTokens::Keep)?, listed.get(&Some(id.into())));
            let is_special = own.map_or(tokenizer.decode(&[id], SpecialTokens::Skip)?.is_empty(), |own| {
                own["special"] == true
            });
            let text = own.and_then(|own| own["content"].as_str()).unwrap_or(&decoded);
            place(Some(id.into()), text, if is_special { Kind::Control } else { Kind::Added });
        }
        if beyond > 0 {
            job.warnings
                .push(format!("{beyond} of the tokenizer's tokens have no embedding, and are left out"));
        }
        Ok(Self(tokens))
    }

    fn id(&self, text: &str) -> Option<u32> {
        self.0.iter().position(|(own, _)| own == text).map(|id| id as u32)
    }

    /// llama.cpp's SentencePiece joins the neighbours that make the token of highest score, so scores
    /// that fall with each token's first merge give the merges' order.
    fn scores(&self, merges: &[(&str, &str)]) -> Vec<f32> {
        let ranks: HashMap<_, _> = merges
            .iter()
            .enumerate()
            .rev()
            .map(|(rank, (left, right))| (format!("{left}{right}"), rank))
            .collect();
        self.0.iter().map(|(text, _)| -(ranks.get(text).copied().unwrap_or(merges.len()) as f32)).collect()
    }
}

fn merges(model: &Value) -> Option<Vec<(&str, &str)>> {
    let merges = model["merges"].as_array().filter(|_| model["type"] == "BPE" || model["type"].is_null())?;
    merges
        .iter()
        .map(|merge| {
            merge.as_str().map_or(merge[0].as_str().zip(merge[1].as_str()), |both| both.split_once(' '))
        })
        .collect()
}

/// The steps of a normaliser or a pre-tokenizer, which keeps them under `list` if it has several.
fn steps<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    stage[list].as_array().map_or_else(|| vec![stage], |steps| steps.iter().collect())
}

/// llama.cpp's name for the way that a byte-level tokenizer splits text into words. As in training, a
/// tokenizer class of transformers overrules the file.
fn word_splitter(file: &Value, config: &Value) -> Option<&'static str> {
    let is_plain = config["add_prefix_space"] != true;
    match config["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast")) {
        Some("GPT2Tokenizer") if is_plain => return Some("gpt-2"),
        Some("Qwen2Tokenizer") if is_plain => return Some("qwen2"),
        Some("Qwen3_5Tokenizer") if is_plain => return Some("qwen35"),
        _ => {}
    }
    let steps = steps(&file["pre_tokenizer"], "pretokenizers");
    let (bytes, before) = steps
        .split_last()
        .filter(|(last, _)| last["type"] == "ByteLevel" && last["add_prefix_space"] != true)?;
    match (before, bytes["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["individual_digits"] == true => Some("smollm"),
        ([split], false) => {
            let pattern = split["pattern"]["Regex"].as_str()?;
            let (name, _) = known_patterns().into_iter().find(|(_, known)| known == pattern)?;
            // Granite and OLMo have Llama 3's words, but look none up whole.
            Some(if name == "llama-bpe" && file["model"]["ignore_merges"] != true { "dbrx" } else { name })
        }
        _ => None,
    }
}

fn known_patterns() -> [(&'static str, String); 5] {
    let (lead, spaces) = (r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+");
    let usual = |letter: &str, number: &str, not_symbols: &str| {
        format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}{letter}+|{number}| ?[^\s{not_symbols}]+[\r\n]*|{spaces}"
        )
    };
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let cased = |ending: &str, number: &str| {
        format!(
            r"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}"
        )
    };
    [
        ("llama-bpe", usual(r"\p{L}", r"\p{N}{1,3}", r"\p{L}\p{N}")),
        ("qwen2", usual(r"\p{L}", r"\p{N}", r"\p{L}\p{N}")),
        ("qwen35", usual(r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}\p{N}")),
        ("tekken", cased("", r"\p{N}")),
        ("gpt-4o", cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")),
    ]
}

/// Whether a SentencePiece tokenizer puts a space before its text.
fn adds_space(file: &Value, config: &Value) -> bool {
    let is_llamas =
        config["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("LlamaTokenizer"));
    let mut all = steps(&file["normalizer"], "normalizers")
        .into_iter()
        .chain(steps(&file["pre_tokenizer"], "pretokenizers"));
    if is_llamas {
        config["add_prefix_space"] != false
    } else {
        all.any(|step| {
            step["type"] == "Prepend" || step["type"] == "Metaspace" && step["prepend_scheme"] != "never"
        })
    }
}

/// Sets the tokens, the template and the stop tokens. Returns the stop tokens' texts.
pub(super) fn describe(job: &mut Job<'_>, metadata: &mut Metadata) -> Result<Vec<String>> {
    job.save_tokenizer()?;
    let folder = job.staging.scratch();
    let (file, config) = (read_json(&folder.join(TOKENIZER))?, read_json(&folder.join(TOKENIZER_CONFIG))?);
    let merges =
        merges(&file["model"]).ok_or_else(|| Error::not_in_llama_cpp("a tokenizer that is not BPE"))?;
    let tokens = Tokens::read(job, &file)?;
    if tokens.0.iter().any(|(_, kind)| *kind == Kind::Byte) {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", tokens.scores(&merges));
        let adds_space = adds_space(&file, &config);
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
        if adds_space && config["legacy"] != true {
            job.warnings
                .push("llama.cpp adds a space after special tokens, where transformers may not".into());
        }
    } else {
        let splitter = word_splitter(&file, &config)
            .ok_or_else(|| Error::not_in_llama_cpp("this tokenizer's `pre_tokenizer`"))?;
        if matches!(splitter, "tekken" | "gpt-4o") {
            job.warnings
                .push("llama.cpp splits words at combining marks, and this tokenizer does not".into());
        }
        let merges: Vec<_> = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", splitter);
        metadata.set("tokenizer.ggml.merges", merges.iter().map(String::as_str).collect::<Vec<_>>());
    }
    metadata.set("tokenizer.ggml.tokens", tokens.0.iter().map(|(text, _)| text.as_str()).collect::<Vec<_>>());
    metadata
        .set("tokenizer.ggml.token_type", tokens.0.iter().map(|(_, kind)| *kind as i32).collect::<Vec<_>>());

    let named = |key: &str| tokens.id(config[key].get("content").unwrap_or(&config[key]).as_str()?);
    let (stops, opening) = (job.stop_tokens(), job.export.tokenizer.encode("")?.first().copied());
    let eos = named("eos_token").or(stops.first().copied());
    let mut other_stops = stops.iter().copied().filter(|token| Some(*token) != eos);
    let roles = [
        // Without one, llama.cpp would take an ordinary token for it.
        ("bos", opening.or(named("bos_token")).or(eos)),
        ("eos", eos),
        ("eot", other_stops.next()),
        ("eom", other_stops.next()),
        ("unknown", named("unk_token")),
        ("padding", named("pad_token")),
    ];
    for (role, token) in roles.into_iter().filter_map(|(role, token)| Some((role, token?))) {
        metadata.set(&format!("tokenizer.ggml.{role}_token_id"), token);
    }
    metadata.set("tokenizer.ggml.add_bos_token", opening.is_some());
    metadata.set("tokenizer.ggml.add_eos_token", false);
    let text = |token: u32| tokens.0[token as usize].0.clone();
    job.warnings.extend(other_stops.map(|token| {
        format!(
            "a GGUF file names three stop tokens at most; give llama.cpp {:?} as a stop string",
            text(token)
        )
    }));

    for (key, name) in
        ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"].into_iter().zip(TEMPLATES)
    {
        let path = folder.join(name);
        if path.exists() {
            let template = fs::read_to_string(&path).map_err(Error::at(&path))?;
            metadata.set(key, job.with_thinking_pinned(template).as_str());
        }
    }
    Ok(stops.into_iter().map(text).collect())
}
