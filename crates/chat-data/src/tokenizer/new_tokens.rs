//! Adding tokens to a tokenizer.

use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::ChatTokenizer;
use super::files::Files;
use crate::{DataError, Result, TemplateOptions};

fn refusal(cause: impl ToString) -> DataError {
    DataError::Option { option: "add-tokens", cause: cause.to_string() }
}

/// A token's id, and the ids that its text had before.
type NewToken = (u32, Vec<u32>);

impl ChatTokenizer {
    /// This tokenizer, with each of `texts` as one token. Beside it comes each one's id, with the ids that its
    /// text had before. A text that was one token already stays that token.
    ///
    /// The new ones are not special, so answers show them.
    pub fn with_tokens(&self, texts: &[String]) -> Result<(Self, Vec<NewToken>)> {
        let (mut tokenizer, mut tokens) = (self.encoder.tokenizer.clone(), Vec::new());
        for (index, text) in texts.iter().enumerate() {
            if texts[..index].contains(text) {
                continue;
            }
            let pieces: Vec<u32> = self.tokens(text).map_err(refusal)?.iter().map(|token| token.id).collect();
            let id = match (&pieces[..], tokenizer.token_to_id(text)) {
                ([], _) => return Err(refusal(format!("{text:?} has no text; leave it out"))),
                (&[id], _) if self.encoder.tokenizer.decode(&[id], false).is_ok_and(|own| own == *text) => id,
                (_, Some(id)) if pieces.contains(&id) => id,
                (_, Some(id)) => {
                    return Err(refusal(format!(
                        "the vocabulary spells token {id} as {text:?}, so it cannot be added; leave it out"
                    )));
                }
                (_, None) => add(&mut tokenizer, text)?,
            };
            tokens.push((id, if pieces.contains(&id) { vec![id] } else { pieces }));
        }
        let options = TemplateOptions { template_time: self.template_time.clone(), ..self.options.clone() };
        let files =
            Files { templates: Some(self.template.sources.clone()), ..self.files.listing(&tokenizer)? };
        let mut grown = Self::from_files(files, "tokenizer.json".as_ref(), &options)?;
        grown.notices.extend(self.notices.iter().filter(|notice| *notice == super::NO_TEMPLATE).cloned());
        Ok((grown, tokens))
    }
}

fn add(tokenizer: &mut Tokenizer, text: &str) -> Result<u32> {
    tokenizer.add_tokens([AddedToken::from(text, false).normalized(false)]).map_err(refusal)?;
    let id = tokenizer.token_to_id(text).ok_or_else(|| refusal(format!("{text:?} cannot be a token")))?;
    // A byte-level decoder takes some letters, such as é, for the bytes that they stand for in its vocabulary.
    match tokenizer.decode(&[id], false).map_err(refusal)? {
        shown if shown.trim() == text.trim() => Ok(id),
        shown => {
            Err(refusal(format!("this tokenizer would decode {text:?} as {shown:?}; spell it in ASCII")))
        }
    }
}

impl Files {
    /// These files, with all the added tokens of `tokenizer`. They stay as they are if they have them.
    fn listing(&self, tokenizer: &Tokenizer) -> Result<Self> {
        let mut file: Value = serde_json::from_str(&self.tokenizer_json).map_err(refusal)?;
        let mut listed = file["added_tokens"].as_array().cloned().unwrap_or_default();
        let mut missing: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        missing.retain(|(id, _)| listed.iter().all(|known| known["id"] != *id));
        missing.sort_by_key(|(id, _)| *id);
        let mut config = self.config.clone();
        for (id, token) in &missing {
            let mut entry = json!(token);
            if let Some(Value::Object(by_id)) = config.get_mut("added_tokens_decoder") {
                by_id.insert(id.to_string(), entry.clone());
            }
            entry["id"] = json!(id);
            listed.push(entry);
        }
        file["added_tokens"] = listed.into();
        let tokenizer_json =
            if missing.is_empty() { self.tokenizer_json.clone() } else { format!("{file:#}\n") };
        Ok(Self { tokenizer_json, config, templates: None })
    }
}
