//! A model folder's tokenizer files, read as transformers reads them, and written again.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::encoder::{GPT2_WORDS, QWEN2_WORDS, QWEN3_5_WORDS};
use crate::encoding::decoded;
use crate::template::Sources;
use crate::{DataError, Result};

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

pub(super) struct Files {
    pub tokenizer_json: String,
    /// `tokenizer_config.json` without its template, and with what other files add to it.
    pub config: Map<String, Value>,
    pub templates: Option<Sources>,
}

impl Files {
    pub fn read(folder: &Path) -> Result<Self> {
        let tokenizer_json = read_text(&folder.join(TOKENIZER))?.ok_or_else(|| {
            DataError::file(folder, "no tokenizer.json here; transformers' `save_pretrained` writes one")
        })?;
        let mut config = read_object(&folder.join(CONFIG))?;
        for (name, token) in read_object(&folder.join("special_tokens_map.json"))? {
            config.entry(name).or_insert(token);
        }
        // For these architectures transformers overrules the class that the tokenizer's config names.
        match read_object(&folder.join("config.json"))?.get("model_type").and_then(Value::as_str) {
            Some("qwen2") => config.insert("tokenizer_class".into(), "Qwen2Tokenizer".into()),
            Some("qwen3_5" | "qwen3_5_moe") => {
                config.insert("tokenizer_class".into(), "Qwen3_5Tokenizer".into())
            }
            // This class keeps `tokenizer.json` as it is.
            Some(
                "glm" | "glm4" | "granite" | "granitemoehybrid" | "ministral3" | "mistral" | "mistral3"
                | "olmo2" | "olmo3" | "phi3",
            ) if config.contains_key("tokenizer_class") => {
                config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into())
            }
            _ => None,
        };

        let in_config = config.shift_remove("chat_template").unwrap_or_default();
        let named = |name: &str| {
            let entry = in_config.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(str::to_owned)
        };
        let templates = match read_text(&folder.join(TEMPLATE))? {
            Some(default) => Some(Sources { default, tool_use: read_text(&folder.join(TOOL_TEMPLATE))? }),
            None => (in_config.as_str().map(str::to_owned).or_else(|| named("default")))
                .map(|default| Sources { default, tool_use: named("tool_use") }),
        };
        Ok(Self { tokenizer_json, config, templates })
    }

    /// `bos_token`, `eos_token` and their like, which templates see as variables.
    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.config.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| {
            Some((name.as_str(), token.get("content").unwrap_or(token).as_str()?))
        })
    }

    pub fn tokenizer(&self, folder: &Path) -> Result<Tokenizer> {
        self.build().map_err(|error| {
            DataError::file(
                &folder.join(TOKENIZER),
                format!("not a usable tokenizer: {error}; fetch it again"),
            )
        })
    }

    fn build(&self) -> tokenizers::Result<Tokenizer> {
        let mut tokenizer = Tokenizer::from_bytes(&self.tokenizer_json)?;
        tokenizer.with_truncation(None)?.with_padding(None);
        if let Some((normalizer, pre_tokenizer)) = self.class_pipeline(&tokenizer) {
            tokenizer.with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(normalizer)?)?;
            tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(
                &pre_tokenizer.to_string(),
            )?));
        }

        let listed = self.config.get("added_tokens_decoder").cloned().unwrap_or_else(|| json!({}));
        let listed: BTreeMap<u32, AddedToken> = serde_json::from_value(listed).unwrap_or_default();
        let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| self.config.get(key));
        let extra = lists.into_iter().filter_map(|list| list?.as_array()).find(|list| !list.is_empty());
        let extra =
            extra.into_iter().flatten().filter_map(|token| token.get("content").unwrap_or(token).as_str());
        let named = self.special_tokens().map(|(_, token)| token).chain(extra);
        let named = named.map(|token| AddedToken::from(token, true));
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let missing: Vec<_> =
            listed.into_values().chain(named).filter(|token| !known.contains_key(&token.content)).collect();
        tokenizer.add_tokens(missing)?;
        Ok(tokenizer)
    }

    /// The normaliser and pre-tokenizer that a tokenizer class of transformers puts in place of the file's.
    ///
    /// They can differ: SmolLM2's file splits off digits first, and `GPT2Tokenizer` does not. An adapter
    /// must see the ids in training that it will be given later.
    fn class_pipeline(&self, tokenizer: &Tokenizer) -> Option<(Value, Value)> {
        let flag = |name: &str| self.config.get(name).and_then(Value::as_bool);
        let bytes = |words: &str| {
            let split = json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
            let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
            json!({"type": "Sequence", "pretokenizers": [split, bytes]})
        };
        let byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
        let plain = byte_level && flag("add_prefix_space") != Some(true);
        match self.config.get("tokenizer_class")?.as_str()?.trim_end_matches("Fast") {
            "GPT2Tokenizer" if plain => Some((Value::Null, bytes(GPT2_WORDS))),
            "Qwen2Tokenizer" if plain => Some((json!({"type": "NFC"}), bytes(QWEN2_WORDS))),
            "Qwen3_5Tokenizer" if plain => Some((json!({"type": "NFC"}), bytes(QWEN3_5_WORDS))),
            "LlamaTokenizer" if tokenizer.token_to_id("▁").is_some() && !byte_level => {
                let scheme = match (flag("add_prefix_space"), flag("legacy")) {
                    (Some(false), _) => "never",
                    (_, Some(true)) => "always",
                    _ => "first",
                };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                Some((Value::Null, spaces))
            }
            _ => None,
        }
    }

    pub fn write(&self, folder: &Path, templates: &Sources) -> Result<()> {
        write_atomically(&folder.join(TOKENIZER), &self.tokenizer_json)?;
        write_atomically(&folder.join(CONFIG), &format!("{:#}\n", Value::from(self.config.clone())))?;
        write_atomically(&folder.join(TEMPLATE), &templates.default)?;
        templates.tool_use.iter().try_for_each(|text| write_atomically(&folder.join(TOOL_TEMPLATE), text))
    }
}

/// The text of a file, if it exists.
pub(super) fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::File::open(path).and_then(|file| io::read_to_string(decoded(file, None))) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(DataError::io(path)(error)),
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|error| DataError::file(path, format!("not a JSON object: {error}")))
}

fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        // Not `NamedTempFile::new_in`, whose files only their owner may read.
        let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(DataError::io(path))
}
