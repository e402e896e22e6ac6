//! The rewards that need no code.

use std::borrow::Cow;
use std::str::FromStr;

use regex::Regex;
use serde_json::{Map, Value};

use super::numeric::{Answer, is_mathematical};
use super::text::{final_answer, format_score, is_json, word_f1};
use super::{Attempt, Reward, RewardError};

/// A reward from 0 to 1, parsed from its name. Those that compare do so with the row's [`reference()`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum BuiltIn {
    /// `numeric`: the completion's answer has the value of the reference's, however each is written.
    Numeric,
    /// `exact`: their final answers are the same text.
    Exact,
    /// `contains`: the completion has the reference's final answer in it, in any letter case.
    Contains,
    /// `f1`: the overlap of their final answers' words.
    F1,
    /// `regex:PATTERN`: the pattern is found in the completion.
    Regex(Pattern),
    /// `format`: it is `<reasoning>…</reasoning><answer>…</answer>`, with part marks for the tags.
    Format,
    /// `tag_count`: a quarter for each tag of a think block and an answer block that is there once, on a
    /// line of its own.
    TagCount,
    /// `json`: its final answer is a JSON object or array.
    Json,
    /// `length`: 1 up to half the longest length allowed, falling to 0 there; 0 if it is empty.
    Length,
    /// `combined`: 0.6 for being right (`numeric` if the reference's final answer is a number or is boxed, else
    /// `f1`), 0.3 for `format` and 0.1 for `length`.
    Combined,
}

/// Keeps the `regex` crate, and so its version, out of the API.
#[derive(Debug, Clone)]
pub struct Pattern(Regex);

const NAMED: [(&str, BuiltIn); 9] = [
    ("numeric", BuiltIn::Numeric),
    ("exact", BuiltIn::Exact),
    ("contains", BuiltIn::Contains),
    ("f1", BuiltIn::F1),
    ("format", BuiltIn::Format),
    ("tag_count", BuiltIn::TagCount),
    ("json", BuiltIn::Json),
    ("length", BuiltIn::Length),
    ("combined", BuiltIn::Combined),
];

impl FromStr for BuiltIn {
    type Err = RewardError;

    fn from_str(text: &str) -> Result<Self, RewardError> {
        if let Some(pattern) = text.strip_prefix("regex:") {
            return Ok(Self::Regex(Pattern(Regex::new(pattern)?)));
        }
        let known = NAMED.into_iter().find(|(name, _)| *name == text).map(|(_, reward)| reward);
        let names = NAMED.map(|(name, _)| name).join(", ");
        let hint = if text.contains(".py") { "; a Python file goes in --reward-funcs" } else { "" };
        Ok(known.ok_or_else(|| {
            format!("there is no reward {text:?}; there are {names} and regex:PATTERN{hint}")
        })?)
    }
}

/// The columns that may hold a row's reference, best first, in any letter case.
pub const REFERENCE_COLUMNS: [&str; 8] =
    ["answer", "output", "solution", "ground_truth", "final_answer", "target", "reference", "gold"];

/// The right answer that a row gives: the first of the [`REFERENCE_COLUMNS`] that is not empty.
pub fn reference(columns: &Map<String, Value>) -> Result<Cow<'_, str>, RewardError> {
    let text = |name| match columns.iter().find(|(column, _)| column.eq_ignore_ascii_case(name))?.1 {
        Value::Null => None,
        Value::String(text) => (!text.trim().is_empty()).then(|| text.into()),
        other => Some(other.to_string().into()),
    };
    Ok(REFERENCE_COLUMNS.into_iter().find_map(text).ok_or(
        "the row has no `answer`, `output` or `solution` to compare with; --columns answer=COLUMN names another",
    )?)
}

impl BuiltIn {
    /// Whether it gives marks for the reasoning and answer tags.
    pub fn wants_format(&self) -> bool {
        matches!(self, Self::Format | Self::Combined)
    }

    fn score_one(&self, attempt: &Attempt<'_>) -> Result<f64, RewardError> {
        let (completion, reference) = (attempt.completion, || reference(attempt.columns));
        Ok(match self {
            Self::Numeric => {
                let wanted =
                    Answer::of_reference(&reference()?).ok_or("the row's reference has no number in it")?;
                f64::from(wanted.is_given_by(completion))
            }
            Self::Exact => f64::from(final_answer(completion) == final_answer(&reference()?)),
            Self::Contains => {
                f64::from(completion.to_lowercase().contains(&final_answer(&reference()?).to_lowercase()))
            }
            Self::F1 => word_f1(final_answer(completion), final_answer(&reference()?)),
            Self::Regex(Pattern(pattern)) => f64::from(pattern.is_match(completion)),
            Self::Format => format_score(completion),
            Self::TagCount => {
                let tags = ["<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"];
                tags.iter().filter(|tag| completion.matches(**tag).count() == 1).count() as f64 / 4.0
            }
            Self::Json => f64::from(is_json(final_answer(completion))),
            Self::Length if completion.trim().is_empty() => 0.0,
            Self::Length => (2.0 * (1.0 - attempt.length_share)).clamp(0.0, 1.0),
            Self::Combined => {
                let right = if is_mathematical(&reference()?) { Self::Numeric } else { Self::F1 };
                0.6 * right.score_one(attempt)?
                    + 0.3 * format_score(completion)
                    + 0.1 * Self::Length.score_one(attempt)?
            }
        })
    }
}

impl Reward for BuiltIn {
    fn name(&self) -> String {
        let is_own =
            |(_, reward): &(&str, Self)| std::mem::discriminant(reward) == std::mem::discriminant(self);
        NAMED.into_iter().find(is_own).map_or("regex", |(name, _)| name).into()
    }

    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>, RewardError> {
        attempts.iter().map(|attempt| self.score_one(attempt)).collect()
    }

    fn check_row(&self, columns: &Map<String, Value>) -> Result<(), RewardError> {
        self.score_one(&Attempt::new("", "", columns)).map(drop)
    }
}
