//! Puts the checks of [`growth`](crate::template::growth) around the operators in a tag.

use std::sync::LazyLock;

use regex::Regex;

use super::{STRING, pattern};
use crate::template::growth::{LEFT, OPERAND, RIGHT};

/// So few values of the largest size fit in memory together. Most tags have no more, and are left as they are.
const UNCHECKED_OPERANDS: usize = 12;
const KEYWORDS: [&str; 8] = ["and", "or", "not", "in", "is", "if", "else", "elif"];

/// `code` is what stands between a tag's brackets, after the keyword of a statement.
pub(super) fn checked(code: &str) -> String {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"(?s){STRING}|\w+|\*\*|\S")));
    let found: Vec<_> = WORDS.find_iter(code).collect();
    let words: Vec<_> = found.iter().map(regex::Match::as_str).collect();
    let joins = |at: &usize| match (words[*at - 1], words[*at]) {
        (before, "+" | "~") => ends_operand(before) && *at + 1 < words.len(),
        // A slice is a copy.
        (before, ",") => before == "]",
        _ => false,
    };
    let joints: Vec<_> = (1..words.len()).filter(joins).collect();
    let mut filters: Vec<_> = joints
        .iter()
        .filter(|_| joints.len() > UNCHECKED_OPERANDS)
        .map(|at| (*at, 1, format!("|{OPERAND}")))
        .collect();

    let mut continued = std::collections::HashSet::new();
    for at in (1..words.len()).filter(|&at| words[at] == "*" && ends_operand(words[at - 1])) {
        let end = operand_end(&words, at + 1);
        let goes_on = words.get(end) == Some(&"*");
        filters.extend((!continued.contains(&at)).then(|| (at, 1, format!("|{LEFT}"))));
        filters.push((end, 0, format!("|{RIGHT}({goes_on})")));
        continued.insert(end);
    }
    filters.sort();
    let (mut out, mut copied) = (String::new(), 0);
    for (before, _, filter) in filters {
        let at = found[before - 1].end();
        out.extend([&code[std::mem::replace(&mut copied, at)..at], &filter]);
    }
    out + &code[copied..]
}

fn ends_operand(word: &str) -> bool {
    word.ends_with(|c: char| c.is_alphanumeric() || "_'\")]}".contains(c)) && !KEYWORDS.contains(&word)
}

/// The index after the operand that starts at `start`, with its attributes, calls, filters and power.
fn operand_end(words: &[&str], start: usize) -> usize {
    let (mut depth, mut is_whole) = (0_usize, false);
    let length = words[start..].iter().position(|word| {
        match *word {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth > 0 => (depth, is_whole) = (depth - 1, true),
            _ if depth > 0 => {}
            "." | "|" | "**" => is_whole = false,
            _ if is_whole => return true,
            word => is_whole = ends_operand(word),
        }
        false
    });
    length.map_or(words.len(), |length| start + length)
}
