//! Which layers get an adapter.

use std::fmt;

use regex::Regex;

use crate::{Error, KeyStyle, LayerKind, LinearShape};

const ALL_LINEAR: &str = "all-linear";

/// A choice of linear layers, matched against their full names as PEFT matches them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Targets {
    /// Every linear layer but the embedding and the head.
    AllLinear,
    /// Layers whose name is one of these, or ends with a dot and one of these. `all-linear` may be among them.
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

/// Whether `expression` matches `name` in either style.
pub(crate) fn is_match(expression: &Regex, name: &str) -> bool {
    expression.is_match(name) || expression.is_match(&KeyStyle::Multimodal.spell(name))
}

/// Whether `full`, in either style, is `name` or ends with a dot and `name`.
pub(crate) fn is_named(full: &str, name: &str) -> bool {
    let ends =
        |full: &str| full.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.'));
    ends(full) || (name.contains("language_model") && ends(&KeyStyle::Multimodal.spell(full)))
}

/// The names by which target modules can choose a layer.
fn module_names(layer: &LinearShape) -> &[String] {
    let is_module = layer.kind == LayerKind::Module || layer.is_table();
    if is_module { std::slice::from_ref(&layer.name) } else { layer.former_names() }
}

/// The ends of the layers' names, each once: one part for a module, and two for a parameter.
pub(crate) fn kinds<'a>(layers: impl IntoIterator<Item = &'a LinearShape>) -> Vec<String> {
    let mut kinds = Vec::new();
    for layer in layers {
        let name = layer.module().filter(|_| !layer.is_parameter()).unwrap_or(&layer.name);
        let dot = name.rmatch_indices('.').nth(usize::from(layer.is_parameter()));
        let kind = &name[dot.map_or(0, |(dot, _)| dot + 1)..];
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
            [word] if word.eq_ignore_ascii_case(ALL_LINEAR) => Self::AllLinear,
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
            .filter(|name| *name != ALL_LINEAR)
            .filter(|name| !layers.iter().flat_map(module_names).any(|full| is_named(full, name)))
            .collect()
    }

    /// Whether each of `layers` is chosen. Choosing none is an error.
    pub fn select(&self, layers: &[LinearShape]) -> Result<Vec<bool>, Error> {
        let chosen = self.matches(layers)?;
        if !chosen.contains(&true) {
            let modules: Vec<_> =
                layers.iter().flat_map(module_names).map(|name| LinearShape::new(name, [0; 2])).collect();
            return Err(Error::NoSuchTarget { target: self.to_string(), available: kinds(&modules) });
        }
        Ok(chosen)
    }

    pub(crate) fn has_all_linear(&self) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| name == ALL_LINEAR),
            other => *other == Self::AllLinear,
        }
    }

    pub(crate) fn matches(&self, layers: &[LinearShape]) -> Result<Vec<bool>, Error> {
        let expression = if let Self::Pattern(pattern) = self { Some(compile(pattern, "")?) } else { None };
        let matches = |full: &&String| match (self, &expression) {
            (Self::Names(names), _) => names.iter().any(|name| is_named(full, name)),
            (_, expression) => expression.iter().any(|expression| is_match(expression, full)),
        };
        let mut chosen = Vec::new();
        for layer in layers {
            let is_chosen = |full: &&String| self.has_all_linear() && !layer.is_table() || matches(full);
            let count = module_names(layer).iter().filter(is_chosen).count();
            if (1..module_names(layer).len()).contains(&count) {
                return Err(Error::HalfFused {
                    name: layer.name.clone(),
                    modules: module_names(layer).to_vec(),
                });
            }
            chosen.push(count > 0);
        }
        Ok(chosen)
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllLinear => formatter.write_str(ALL_LINEAR),
            Self::Names(names) => formatter.write_str(&names.join(",")),
            Self::Pattern(pattern) => formatter.write_str(pattern),
        }
    }
}
