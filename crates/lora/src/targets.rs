//! Which layers get an adapter.

use std::fmt;

use regex::Regex;

use crate::{Error, LinearShape};

/// A choice of linear layers, matched against their full names as PEFT matches them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Targets {
    /// Every linear layer but the head.
    AllLinear,
    /// Layers whose name is one of these, or ends with a dot and one of these.
    Names(Vec<String>),
    /// Layers whose whole name this regular expression matches.
    Pattern(String),
}

/// `pattern` after `before`, anchored at both ends.
pub(crate) fn compile(pattern: &str, before: &str) -> Result<Regex, Error> {
    // Alone first: an unbalanced pattern could otherwise close the group around it.
    Regex::new(pattern)
        .and_then(|_| Regex::new(&format!("^{before}(?:{pattern})$")))
        .map_err(|cause| Error::Pattern { pattern: pattern.into(), cause: cause.to_string() })
}

fn is_named(layer: &LinearShape, name: &str) -> bool {
    layer.name.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

/// The last parts of the layers' names, each once.
pub(crate) fn kinds<'a>(layers: impl IntoIterator<Item = &'a LinearShape>) -> Vec<String> {
    let mut kinds = Vec::new();
    for kind in layers.into_iter().filter_map(|layer| layer.name.rsplit('.').next()) {
        if !kinds.iter().any(|known| known == kind) {
            kinds.push(kind.to_owned());
        }
    }
    kinds
}

impl Targets {
    /// Reads what a user typed: `all-linear`, names (also several in a word, with commas), or one
    /// regular expression.
    pub fn from_words(words: &[String]) -> Self {
        let is_name = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "_-., ".contains(c));
        match words {
            [word] if word.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            [word] if !is_name(word) => Self::Pattern(word.clone()),
            _ => {
                let names =
                    words.iter().flat_map(|word| word.split([',', ' '])).filter(|name| !name.is_empty());
                Self::Names(names.map(String::from).collect())
            }
        }
    }

    /// The names that match none of `layers`. A list written for several architectures has some.
    pub fn unmatched(&self, layers: &[LinearShape]) -> Vec<&str> {
        let Self::Names(names) = self else { return Vec::new() };
        names
            .iter()
            .map(String::as_str)
            .filter(|name| !layers.iter().any(|layer| is_named(layer, name)))
            .collect()
    }

    /// Whether each of `layers` is chosen. Choosing none is an error.
    pub fn select(&self, layers: &[LinearShape]) -> Result<Vec<bool>, Error> {
        let chosen: Vec<bool> = match self {
            Self::AllLinear => vec![true; layers.len()],
            Self::Names(names) => {
                layers.iter().map(|layer| names.iter().any(|name| is_named(layer, name))).collect()
            }
            Self::Pattern(pattern) => {
                let expression = compile(pattern, "")?;
                layers.iter().map(|layer| expression.is_match(&layer.name)).collect()
            }
        };
        if !chosen.contains(&true) {
            return Err(Error::NoSuchTarget { target: self.to_string(), available: kinds(layers) });
        }
        Ok(chosen)
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllLinear => formatter.write_str("all-linear"),
            Self::Names(names) => formatter.write_str(&names.join(",")),
            Self::Pattern(pattern) => formatter.write_str(pattern),
        }
    }
}
