//! A request's messages or prompts, as tokens.

use chat_data::{Conversation, ReplyParser};
use serde::Deserialize;
use serde_json::Value;

use super::params::Params;
use crate::Model;
use crate::refusal::{Refusal, excerpt};

/// What the model is to continue.
pub(super) struct Prompts {
    pub tokens: Vec<Vec<u32>>,
    /// What `temper generate` adds to its seed for the same prompt: the turns of its chat.
    pub turns: usize,
    /// What reads a chat's answer.
    pub parser: Option<ReplyParser>,
}

/// `/v1/completions` takes any of these.
#[derive(Deserialize)]
#[serde(untagged)]
enum Given {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

pub(super) fn of_text(params: &mut Params, model: &Model, most: usize) -> Result<Prompts, Refusal> {
    let encode =
        |text: &String| model.tokenizer.encode(text).map_err(|error| Refusal::invalid("prompt", error));
    let tokens = match params.require("prompt", "a string, a list of token ids, or a list of either")? {
        Given::Text(text) => vec![encode(&text)?],
        Given::Tokens(tokens) => vec![tokens],
        Given::Texts(texts) => texts.iter().take(most + 1).map(encode).collect::<Result<_, _>>()?,
        Given::TokenLists(lists) => lists,
    };
    if tokens.len() > most {
        return Err(Refusal::invalid("prompt", format!("with this `n`, a request may have {most} prompts")));
    }
    Ok(Prompts { tokens, turns: 1 + usize::from(model.system_prompt.is_some()), parser: None })
}

pub(super) fn of_chat(params: &mut Params, model: &Model) -> Result<Prompts, Refusal> {
    let mut chat = Conversation::default();
    chat.messages = params.require("messages", "a list of messages")?;
    if chat.messages.is_empty() {
        return Err(Refusal::invalid("messages", "it must have at least one message"));
    }
    chat.messages.iter_mut().enumerate().try_for_each(|(index, message)| check_message(index, message))?;
    chat.tools = tools(params)?;
    chat.variables = params.take("chat_template_kwargs", "an object")?.unwrap_or_default();

    let plain = model.is_plain.then(|| only_question(&chat)).transpose()?;
    model.system_prompt.iter().for_each(|system_prompt| chat.or_system_prompt(system_prompt));
    let tokens = match plain {
        Some(question) => model.tokenizer.encode(&question),
        None => model.tokenizer.conversation_prompt(&chat),
    };
    let tokens = tokens.map_err(|error| Refusal::invalid("messages", error))?;
    let parser = model.tokenizer.reply_parser(&tokens, &chat.tools);
    let parser = parser.map_err(|error| Refusal::of("tools", "unsupported_parameter", error))?;
    Ok(Prompts { tokens: vec![tokens], turns: chat.messages.len(), parser: Some(parser) })
}

/// A dataset's rows may have many more forms, which a client would only send by mistake.
fn check_message(index: usize, message: &mut Value) -> Result<(), Refusal> {
    let param = |field| format!("messages[{index}].{field}");
    match message["role"].as_str() {
        // OpenAI's newer name for it, which these families' templates would drop without a word.
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => {
            return Err(Refusal::invalid(
                &param("role"),
                "it must be system, developer, user, assistant or tool",
            ));
        }
    }
    let is_text = |part: &Value| part["type"] == "text" && part["text"].is_string();
    match &message["content"] {
        Value::String(_) => Ok(()),
        Value::Array(parts) if parts.iter().all(is_text) => Ok(()),
        Value::Array(_) => Err(Refusal::unsupported(&param("content"), "send only parts of type `text`")),
        Value::Null if message["role"] == "assistant" => Ok(()),
        _ => Err(Refusal::invalid(&param("content"), "it must be a string, or a list of text parts")),
    }
}

/// The tools that the model is shown.
fn tools(params: &mut Params) -> Result<Vec<Value>, Refusal> {
    let tools: Vec<Value> = params.take("tools", "a list of tools")?.unwrap_or_default();
    for (index, tool) in tools.iter().enumerate() {
        if tool["type"] != "function" || !tool["function"]["name"].is_string() {
            let cause = "it must have `\"type\": \"function\"` and a `function` with a `name`";
            return Err(Refusal::invalid(&format!("tools[{index}]"), cause));
        } else if tool["function"]["strict"] == true {
            return Err(Refusal::unsupported(&format!("tools[{index}].function.strict"), "leave it out"));
        }
    }
    match params.take::<Value>("tool_choice", "a string")? {
        Some(choice) if choice == "none" => Ok(Vec::new()),
        Some(choice) if choice != "auto" => {
            let remedy = format!("give \"auto\" or \"none\", not {}", excerpt(&choice.to_string()));
            Err(Refusal::unsupported("tool_choice", &remedy))
        }
        _ => Ok(tools),
    }
}

/// A model that has seen no template continues a lone question as it is, as in `temper generate`.
fn only_question(chat: &Conversation) -> Result<String, Refusal> {
    match &chat.messages[..] {
        [only] if only["role"] == "user" && chat.tools.is_empty() => {
            let parts = only["content"].as_array().into_iter().flatten().map(|part| &part["text"]);
            Ok(parts.chain([&only["content"]]).filter_map(Value::as_str).collect())
        }
        _ => {
            let cause = "this model was trained on plain text; send one user message, or use /v1/completions";
            Err(Refusal::invalid("messages", cause))
        }
    }
}
