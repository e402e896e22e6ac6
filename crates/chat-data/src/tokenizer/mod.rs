//! A model's tokenizer together with its chat template.

mod encoder;
mod files;
mod new_tokens;
mod stream;

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_128;

use crate::mask::TurnFormat;
use crate::message::{Chat, Message};
use crate::template::{CHATML, Ending, Sources, Template, Turn};
use crate::{DataError, Result, TemplateOptions};
use encoder::{AddedTokens, Encoder};
use files::Files;

pub(crate) use encoder::Token;
pub use stream::TextStream;

const NO_TEMPLATE: &str = "the model has no chat template, so chats use ChatML; --chat-template sets another";

/// A model's tokenizer and chat template. It gives the ids that transformers gives.
pub struct ChatTokenizer {
    files: Files,
    encoder: Encoder,
    special: AddedTokens,
    options: TemplateOptions,
    stop_tokens: Vec<u32>,
    notices: Vec<String>,
    pub(crate) template: Template,
    pub(crate) turn_format: TurnFormat,
    /// The EOS token and its text.
    pub(crate) eos: Option<(u32, String)>,
    /// Whether the template ends a turn with nothing that would stop generation.
    pub(crate) needs_eos: bool,
    /// A hash of all that decides the tokens of a row.
    pub(crate) fingerprint: u128,
    template_time: Option<String>,
}

impl ChatTokenizer {
    /// Loads `tokenizer.json`, its config and the chat template from a model's or an adapter's folder.
    pub fn load(folder: impl AsRef<Path>, options: &TemplateOptions) -> Result<Self> {
        Self::from_files(Files::read(folder.as_ref())?, folder.as_ref(), options)
    }

    /// Errors name `folder`.
    fn from_files(files: Files, folder: &Path, options: &TemplateOptions) -> Result<Self> {
        let tokenizer = files.tokenizer(folder)?;
        let unusable = |error| DataError::file(folder, format!("the tokenizer is unusable: {error}"));
        let special = AddedTokens::new(&tokenizer, |token| token.special).map_err(unusable)?;
        let added =
            AddedTokens::new(&tokenizer, |token| !token.content.trim().is_empty()).map_err(unusable)?;
        let eos = (files.special_tokens().find(|(name, _)| *name == "eos_token"))
            .and_then(|(_, text)| Some((tokenizer.token_to_id(text)?, text.to_owned())));

        let mut notices = Vec::new();
        let sources = choose_template(&files, options, &mut notices)?;
        let variables = template_variables(&files, options, &sources, &mut notices)?;
        let now =
            options.template_time.as_deref().map_or(Ok(chrono::Local::now().fixed_offset()), str::parse);
        let now = now.map_err(|_| DataError::Option {
            option: "template-time",
            cause: "write it as in 2026-01-31T09:00:00Z".into(),
        })?;
        let reads_clock =
            [&sources.default].into_iter().chain(&sources.tool_use).any(|text| text.contains("strftime_now"));
        let template = Template::new(sources, &variables, now).map_err(|cause| {
            DataError::file(
                options.chat_template.as_deref().map_or(folder, |name| {
                    Path::new(if is_template(name) { "--chat-template" } else { name })
                }),
                cause,
            )
        })?;

        let turn_format = TurnFormat::probe(&template);
        let end_tokens = turn_format.all().filter_map(|closer| Some(added.find(closer).next()?.0));
        let mut stop_tokens: Vec<u32> = end_tokens.chain(eos.as_ref().map(|eos| eos.0)).collect();
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let has_end_token = added.find(&turn_format.last).next().is_some();
        let foreign = !has_end_token && turn_format.ends_with_marker() && template.sources.default != CHATML;
        if foreign {
            notices.push(format!(
                "the chat template ends a turn with {:?}, which is no token of this tokenizer, so generation \
                 will not stop there; use a template made for this model",
                turn_format.last.trim()
            ));
        }

        let needs_eos = turn_format.known() && !has_end_token && !foreign;
        if needs_eos && eos.is_some() {
            notices.push(
                "the chat template ends a turn with no token, so EOS is added after a chat's last answer"
                    .into(),
            );
        }

        let settings = serde_json::json!([&files.config, &template.sources, variables, &turn_format.sample]);
        Ok(Self {
            fingerprint: xxh3_128(format!("{settings}{}", files.tokenizer_json).as_bytes()),
            encoder: Encoder::new(tokenizer).map_err(unusable)?,
            options: TemplateOptions { chat_template: None, template_time: None, ..options.clone() },
            template_time: reads_clock.then(|| now.to_rfc3339()),
            needs_eos,
            files,
            special,
            stop_tokens,
            notices,
            template,
            turn_format,
            eos,
        })
    }

    /// Writes the tokenizer and the template in use into `folder`, for transformers and [`load`](Self::load).
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.files.write(folder.as_ref(), &self.template.sources)
    }

    /// The options with which a folder written by [`save`](Self::save) loads as this tokenizer.
    pub fn saved_options(&self) -> &TemplateOptions {
        &self.options
    }

    /// The time that the template sees, if it asks. As [`TemplateOptions::template_time`], it gives the
    /// same tokens on another day.
    pub fn template_time(&self) -> Option<&str> {
        self.template_time.as_deref()
    }

    /// What the user should hear about the template, such as that ChatML stands in for a missing one.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The ids of `messages` and the generation prompt: what the model continues with its answer.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let turns: Vec<_> = messages.iter().map(Turn::from).collect();
        let text = self.template.bind(&Chat::default()).render(&turns, Ending::GenerationPrompt);
        let tokens = self.tokens(&text.map_err(DataError::Template)?).map_err(DataError::Tokenizer)?;
        Ok(tokens.iter().map(|token| token.id).collect())
    }

    /// The ids of a plain text, with no template. BOS comes first, once, if the tokenizer adds it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.plain_ids(text).map_err(DataError::Tokenizer)
    }

    /// The text of `ids`. Ids beyond the vocabulary, which a padded model can produce, have none.
    pub fn decode(&self, ids: &[u32], special_tokens: SpecialTokens) -> Result<String> {
        self.encoder.tokenizer.decode(ids, special_tokens == SpecialTokens::Skip).map_err(undecodable)
    }

    /// The tokens that end an answer: EOS, and those with which the template ends a turn.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The tokenizer's own EOS.
    pub fn eos_token(&self) -> Option<u32> {
        self.eos.as_ref().map(|(id, _)| *id)
    }

    /// The tokens that were added to the learnt vocabulary, such as a template's markers, in order.
    pub fn added_tokens(&self) -> Vec<u32> {
        let mut ids: Vec<u32> = self.encoder.tokenizer.get_added_tokens_decoder().into_keys().collect();
        ids.sort_unstable();
        ids
    }

    pub(crate) fn tokens(&self, text: &str) -> Result<Vec<Token>, String> {
        self.encoder.encode(text).map_err(|error| format!("the tokenizer cannot encode this text: {error}"))
    }

    pub(crate) fn plain_ids(&self, text: &str) -> Result<Vec<u32>, String> {
        let ids: Vec<u32> = self.tokens(text)?.iter().map(|token| token.id).collect();
        let prefix = &self.encoder.prefix;
        Ok(if ids.starts_with(prefix) { ids } else { [prefix.as_slice(), &ids].concat() })
    }

    pub(crate) fn has_token(&self, id: u32) -> bool {
        self.encoder.tokenizer.id_to_token(id).is_some()
    }

    pub(crate) fn has_special_token(&self, text: &str) -> bool {
        self.special.find(text).next().is_some()
    }
}

impl fmt::Debug for ChatTokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTokenizer").field("stop_tokens", &self.stop_tokens).finish_non_exhaustive()
    }
}

/// Whether it is a template's own text, as recipes give it, and not a file's name.
fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

fn choose_template(files: &Files, options: &TemplateOptions, notices: &mut Vec<String>) -> Result<Sources> {
    let default = match (options.chat_template.as_deref(), &files.templates) {
        (Some(name), _) if name.eq_ignore_ascii_case("chatml") => CHATML.to_owned(),
        (Some(text), _) if is_template(text) => text.to_owned(),
        (Some(path), _) => files::read_text(Path::new(path))?.ok_or_else(|| DataError::Option {
            option: "chat-template",
            cause: format!("there is no file {path:?}; give a Jinja file, or `chatml`"),
        })?,
        (None, Some(own)) => return Ok(own.clone()),
        (None, None) => {
            notices.push(NO_TEMPLATE.into());
            CHATML.to_owned()
        }
    };
    Ok(Sources { default, tool_use: None })
}

fn template_variables(
    files: &Files,
    options: &TemplateOptions,
    sources: &Sources,
    notices: &mut Vec<String>,
) -> Result<Map<String, Value>> {
    let mut given = options.chat_template_kwargs.clone().unwrap_or_default();
    given.extend(options.enable_thinking.map(|enabled| ("enable_thinking".into(), enabled.into())));
    for name in given.keys() {
        if ["messages", "add_generation_prompt"].contains(&name.as_str()) {
            let cause = format!("`{name}` is set for each row; leave it out");
            return Err(DataError::Option { option: "chat-template-kwargs", cause });
        }
        if !sources.tool_use.iter().chain([&sources.default]).any(|source| source.contains(name)) {
            notices.push(format!("the chat template does not use {name:?}, so setting it changes nothing"));
        }
    }
    Ok(files.special_tokens().map(|(name, token)| (name.into(), token.into())).chain(given).collect())
}

fn undecodable(error: tokenizers::Error) -> DataError {
    DataError::Tokenizer(format!("the tokenizer cannot decode these tokens: {error}"))
}

/// Whether decoded text shows tokens such as `<|im_end|>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialTokens {
    /// Show them.
    Keep,
    /// Leave them out.
    Skip,
}
