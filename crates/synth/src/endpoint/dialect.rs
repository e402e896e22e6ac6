//! Servers differ in the parameters that they take. This learns which from their complaints.

use serde_json::{Value, json};

use crate::Request;

/// How a reply is held to JSON, from the strictest way to none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    #[default]
    Schema,
    AnyJson,
    Free,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Dialect {
    format: Format,
    says_max_completion_tokens: bool,
    lacks_temperature: bool,
    lacks_seed: bool,
    lacks_system_role: bool,
}

impl Dialect {
    pub fn body(self, request: &Request, model: Option<&str>) -> Value {
        let turn = |role: &str, text: &str| json!({"role": role, "content": text});
        let messages = match &request.system {
            Some(system) if !self.lacks_system_role => {
                json!([turn("system", system), turn("user", &request.prompt)])
            }
            _ => json!([turn("user", &request.as_one_turn())]),
        };
        let format = request.schema.as_ref().and_then(|schema| match self.format {
            Format::Schema => {
                Some(json!({"type": "json_schema", "json_schema": {"name": "reply", "strict": true, "schema": schema}}))
            }
            Format::AnyJson => Some(json!({"type": "json_object"})),
            Format::Free => None,
        });
        let limit = if self.says_max_completion_tokens { "max_completion_tokens" } else { "max_tokens" };
        let temperature = (f64::from(request.temperature) * 1e4).round() / 1e4;
        let fields = [
            ("model", model.map(Value::from)),
            ("messages", Some(messages)),
            (limit, Some(request.max_tokens.into())),
            ("temperature", (!self.lacks_temperature).then(|| temperature.into())),
            // Some servers take no more than a signed 32-bit number.
            ("seed", (!self.lacks_seed).then(|| (request.seed >> 33).into())),
            ("response_format", format),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Changes what the server complains of in a request that was sent as `sent`, and says what that
    /// is. With `may_guess`, a complaint that names nothing is taken to be about the format.
    pub fn adapt(&mut self, sent: Sent, complaint: &str, may_guess: bool) -> Option<&'static str> {
        let (Sent { dialect: old, has_schema }, complaint) = (sent, complaint.to_lowercase());
        let names = |words: &[&str]| words.iter().any(|word| complaint.contains(word));
        let is_format = may_guess || names(&["response_format", "schema", "json_object", "grammar"]);
        if !old.says_max_completion_tokens
            && names(&["max_tokens"])
            && names(&["'max_completion_tokens' instead"])
        {
            self.says_max_completion_tokens = true;
            Some("the endpoint wants max_completion_tokens for max_tokens, and gets that")
        } else if !old.lacks_temperature && names(&["temperature"]) {
            self.lacks_temperature = true;
            Some("the endpoint refuses the temperature, and gets none")
        } else if !old.lacks_seed && names(&["seed"]) {
            self.lacks_seed = true;
            Some("the endpoint takes no seed")
        } else if !old.lacks_system_role && names(&["system role", "'system'", "roles must alternate"]) {
            self.lacks_system_role = true;
            Some("the endpoint takes no system turn, so its text goes in the user's")
        } else if has_schema && is_format && old.format == Format::Schema {
            self.format = self.format.max(Format::AnyJson);
            Some("the endpoint refused a request with a JSON schema; asking for any JSON")
        } else if has_schema && is_format && old.format == Format::AnyJson {
            self.format = Format::Free;
            Some("the endpoint refused a request for JSON; asking in the prompt alone")
        } else {
            None
        }
    }
}

/// How a request went out. Other replies may have changed the dialect since.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub dialect: Dialect,
    pub has_schema: bool,
}
