//! A request's parameters, each of which is either read or refused.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use ureq_proto::http::StatusCode;

use crate::refusal::{Refusal, excerpt};

/// These say who is asking, and change no answer.
const LABELS: [&str; 4] = ["user", "metadata", "safety_identifier", "prompt_cache_key"];

/// The parameters that have not been read. A null is as good as none.
pub(super) struct Params(Map<String, Value>);

/// The value at which a parameter that is not implemented asks for nothing. Clients send these unasked.
fn neutral(name: &str) -> Option<Value> {
    Some(match name {
        "frequency_penalty" | "presence_penalty" => json!(0),
        "best_of" => json!(1),
        "logit_bias" => json!({}),
        "response_format" => json!({"type": "text"}),
        "modalities" => json!(["text"]),
        "service_tier" => json!("auto"),
        "store" => json!(false),
        "suffix" => json!(""),
        _ => return None,
    })
}

impl Params {
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let refusal = |cause| {
            Refusal::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body must be a JSON object: {cause}"),
            )
        };
        match serde_json::from_slice(body).map_err(|error| refusal(error.to_string()))? {
            Value::Object(fields) => Ok(Self(fields)),
            other => Err(refusal(format!("it is {}", excerpt(&other.to_string())))),
        }
    }

    /// `expected` says what its type allows.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|_| Refusal::invalid(name, format!("it must be {expected}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<T, Refusal> {
        let missing =
            || Refusal::of(name, "missing_required_parameter", format!("it is needed, as {expected}"));
        self.take(name, expected)?.ok_or_else(missing)
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, Refusal> {
        self.take(name, "true or false")
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Refusal>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let kind = if serde_json::from_value::<T>(json!(0.5)).is_ok() { "a number" } else { "an integer" };
        let expected = format!("{kind} from {} to {}", range.start(), range.end());
        match self.take(name, &expected)? {
            Some(value) if !range.contains(&value) => {
                Err(Refusal::invalid(name, format!("it must be {expected}")))
            }
            value => Ok(value),
        }
    }

    /// Refuses the first that is left and asks for something.
    pub fn finish(self) -> Result<(), Refusal> {
        for (name, value) in
            self.0.iter().filter(|(name, value)| !value.is_null() && !LABELS.contains(&&***name))
        {
            match neutral(name) {
                Some(neutral)
                    if neutral == *value || neutral.is_number() && neutral.as_f64() == value.as_f64() => {}
                Some(neutral) => {
                    return Err(Refusal::unsupported(name, &format!("leave it out, or give {neutral}")));
                }
                None => return Err(Refusal::unsupported(&excerpt(name), "leave it out")),
            }
        }
        Ok(())
    }
}
