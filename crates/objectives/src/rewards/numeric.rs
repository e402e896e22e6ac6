//! Finding a mathematical answer in a text, and comparing it with a reference's.

use std::sync::LazyLock;

use regex::Regex;

use super::text::final_answer;
use super::value::Number;

/// How far after the word "answer" its value may come, in bytes.
const ANSWER_REACH: usize = 50;

macro_rules! pattern {
    ($text:literal) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new($text).expect("a constant"));
        &*PATTERN
    }};
}

/// What a text gives as its answer.
#[derive(Debug)]
pub(super) enum Answer {
    Number(Number),
    /// Such as a pair, an interval or a polynomial, without its spaces. Only the same spelling equals it.
    Formula(String),
}

/// `text` without the LaTeX that only changes its look.
fn plain(text: &str) -> String {
    let looks = pattern!(r"\\(?:left|right|displaystyle)\b|\\[!,;]|\^\s*\{?\\circ\}?|°|\\\$|\*\*");
    let text = pattern!(r"([0-9])\*\*([0-9]+)").replace_all(text, "$1^{$2}");
    let text = looks.replace_all(&text, "");
    let same = [("\\dfrac", "\\frac"), ("\\tfrac", "\\frac"), ("{,}", ","), ("\\%", "%"), ("\\ ", " ")];
    let symbols = [("−", "-"), ("π", "\\pi "), ("\u{a0}", " "), ("\u{202f}", " ")];
    same.iter().chain(&symbols).fold(text.into_owned(), |text, (from, to)| text.replace(from, to))
}

/// What is inside the last `\boxed{…}`, if that is closed.
fn boxed(text: &str) -> Option<&str> {
    let rest = &text[pattern!(r"\\(?:boxed|fbox)\s*\{").find_iter(text).last()?.end()..];
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    });
    Some(&rest[..end?])
}

/// All of `text` as one answer. A name before it and a unit after it are left out.
fn whole(text: &str) -> Answer {
    let text = pattern!(r"\\[()\[\]]|[$€£¥]").replace_all(text, "");
    let text = pattern!(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}").replace_all(&text, " $1");
    let text = text.trim().trim_end_matches('.');
    let value = if text.contains(',') && text.matches('=').count() > 1 {
        text
    } else {
        text.rsplit('=').next().unwrap_or(text)
    };
    let without_unit = pattern!(r"\s+\p{L}[\p{L}/ ]*(?:\^\{?[23]\}?)?$").replace(value, "");
    let number = Number::of_whole(value.trim()).or_else(|| Number::of_whole(without_unit.trim()));
    number.map_or_else(|| Answer::Formula(text.split_whitespace().collect()), Answer::Number)
}

/// The value that follows the last "answer", or else the last one of all.
fn in_prose(text: &str) -> Option<Number> {
    let all: Vec<_> = Number::all_in(text).collect();
    let announced = pattern!(r"(?i)\banswer\b").find_iter(text).last().and_then(|word| {
        let first = all.iter().position(|(start, ..)| *start >= word.end())?;
        // In a sum that is worked out, it is the result.
        let goes_on = |rest: &str| pattern!(r"^[ $)]*[-+=*×][ $(]*[-0-9\\]").is_match(rest);
        let result = all[first..].iter().find(|(.., rest)| !goes_on(rest));
        result.filter(|_| all[first].0 - word.end() <= ANSWER_REACH)
    });
    announced.or(all.last()).map(|(_, number, _)| number.clone())
}

/// The last formula between dollars or LaTeX's brackets, if no number comes after it.
fn last_formula(text: &str) -> Option<&str> {
    let found = pattern!(r"\$\$[^$]+\$\$|\$[^$\s](?:[^$\n]*[^$\s])?\$\B|\\\((?s:.)+?\\\)|\\\[(?s:.)+?\\\]");
    let found = found.find_iter(text).last()?;
    let is_last = !text[found.end()..].contains(|c: char| c.is_ascii_digit());
    (is_last && found.as_str().contains(|c: char| c.is_ascii_digit() || c == '\\')).then_some(found.as_str())
}

impl Answer {
    /// A reference's answer, if it has one.
    pub fn of_reference(text: &str) -> Option<Self> {
        let has_words = |text: &str| pattern!(r"(?:^|[^\\\p{L}])\p{L}{2}|[\p{Han}\n]").is_match(text);
        Self::of(text, |text| !has_words(text) && text.contains(|c: char| c.is_ascii_digit() || c == '\\'))
    }

    /// Whether `completion` gives this answer.
    pub fn is_given_by(&self, completion: &str) -> bool {
        match (self, Self::of(completion, |_| matches!(self, Self::Formula(_)))) {
            (Self::Number(number), Some(Self::Number(other))) => number.equals(&other),
            (Self::Formula(formula), Some(Self::Formula(other))) => *formula == other,
            _ => false,
        }
    }

    /// Text that marks no answer and is no number is prose, unless it `is_formula`.
    fn of(text: &str, is_formula: impl Fn(&str) -> bool) -> Option<Self> {
        let text = plain(final_answer(text));
        if let Some(marked) = boxed(&text).or_else(|| last_formula(&text)) {
            return Some(whole(marked));
        }
        match whole(&text) {
            Self::Formula(_) if !is_formula(&text) => in_prose(&text).map(Self::Number),
            answer => Some(answer),
        }
    }
}

/// Whether a reference's final answer is mathematics, and not words.
pub(super) fn is_mathematical(reference: &str) -> bool {
    let text = plain(final_answer(reference));
    boxed(&text).is_some() || Number::of_whole(text.trim_matches('$')).is_some()
}
