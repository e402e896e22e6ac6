//! The options of a multiple-choice question.

use serde_json::Value;

use crate::cell::{structured, text};

/// Each option's label and text.
pub(super) struct Choices(Vec<(String, String)>);

impl Choices {
    /// From a list, an object of labels and texts, or ARC's two lists `label` and `text`.
    pub fn read(value: &Value) -> Option<Self> {
        let value = structured(value).ok()?;
        let pair = |label: &Value, option: &Value| Some((text(label).ok()?, text(option).ok()?));
        let options: Option<Vec<_>> = match (&*value, &value["label"], &value["text"]) {
            (_, Value::Array(labels), Value::Array(texts)) if labels.len() == texts.len() => {
                labels.iter().zip(texts).map(|(label, option)| pair(label, option)).collect()
            }
            (Value::Object(options), ..) if options.keys().all(|label| label.chars().count() == 1) => {
                options.iter().map(|(label, option)| Some((label.clone(), text(option).ok()?))).collect()
            }
            (Value::Array(options), ..) if options.len() <= 26 => {
                let lettered = ('A'..).zip(options).map(|(letter, option)| match option.get("label") {
                    Some(label) => pair(label, &option["text"]),
                    None => Some((letter.to_string(), text(option).ok()?)),
                });
                lettered.collect()
            }
            _ => None,
        };
        let mut options = options.filter(|options| !options.is_empty())?;
        let own_label = |(label, option): &(String, String)| {
            let rest =
                option.trim_start_matches('(').strip_prefix(label.as_str())?.strip_prefix([')', '.', ':'])?;
            Some((label.clone(), rest.trim_start().to_owned()))
        };
        options = options.iter().map(own_label).collect::<Option<_>>().unwrap_or(options);
        Some(Self(options))
    }

    /// Whether `question` lists them already, each after its label.
    pub fn are_in(&self, question: &str) -> bool {
        let follows =
            |label: &str, before: &str| before.trim_end_matches([' ', ')', '.', ':']).ends_with(label);
        let is_listed = |(label, option): &(String, String)| {
            question.match_indices(option.as_str()).any(|(at, _)| follows(label, &question[..at]))
        };
        self.0.iter().all(is_listed)
    }

    pub fn lines(&self) -> String {
        (0..self.0.len()).map(|index| self.line(index)).collect::<Vec<_>>().join("\n")
    }

    fn line(&self, index: usize) -> String {
        format!("{}. {}", self.0[index].0, self.0[index].1)
    }

    /// The option that `answer` counts to from 0, unless it is an option's label or text.
    pub fn counted(&self, answer: &Value) -> Result<Option<String>, String> {
        let Ok(spelled) = text(answer) else { return Ok(None) };
        let names = |(label, option): &(String, String)| {
            *label == spelled || *option == spelled && answer.is_string()
        };
        match spelled.parse::<usize>() {
            Ok(_) if self.0.iter().any(names) => Ok(None),
            Ok(index) if index < self.0.len() => Ok(Some(self.line(index))),
            Ok(index) => Err(format!(
                "the answer is {index}, but the {} choices count from 0; give the choice's letter or its text",
                self.0.len()
            )),
            Err(_) => Ok(None),
        }
    }
}
