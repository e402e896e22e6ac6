//! Reading answers out of text.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

/// After any thinking: what is between the last answer tags; or after GSM8K's `####`; or else all of it.
pub(super) fn final_answer(text: &str) -> &str {
    let text = text.rsplit_once("</think>").map_or(text, |(_, answer)| answer);
    let tagged = text.rsplit_once("<answer>").and_then(|(_, rest)| rest.split_once("</answer>"));
    let marked = text.rsplit_once("#### ").map(|(_, answer)| answer).filter(|answer| is_number(answer));
    tagged.map(|(answer, _)| answer).or(marked).unwrap_or(text).trim()
}

fn is_number(text: &str) -> bool {
    text.trim().replace(',', "").parse::<f64>().is_ok_and(f64::is_finite)
}

/// 1 for `<reasoning>…</reasoning><answer>…</answer>` and nothing else. Short of that, an eighth for
/// each tag that is there once, so that a model that never gets it right still has a way up.
pub(super) fn format_score(text: &str) -> f64 {
    const TAGS: [&str; 4] = ["<reasoning>", "</reasoning>", "<answer>", "</answer>"];
    let present = TAGS.iter().filter(|tag| text.matches(**tag).count() == 1).count();
    let inner = text.trim().strip_prefix(TAGS[0]).and_then(|rest| rest.strip_suffix(TAGS[3]));
    let parts = inner.and_then(|inner| inner.split_once(TAGS[1]));
    let is_whole = parts.is_some_and(|(reasoning, rest)| {
        !reasoning.trim().is_empty()
            && rest.trim_start().strip_prefix(TAGS[2]).is_some_and(|answer| !answer.trim().is_empty())
    });
    if is_whole && present == TAGS.len() { 1.0 } else { present as f64 / 8.0 }
}

/// Whether it is a JSON object or array, bare or in a code fence.
pub(super) fn is_json(text: &str) -> bool {
    let fenced = text.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    let text = fenced.map_or(text, |inner| inner.strip_prefix("json").unwrap_or(inner));
    serde_json::from_str::<serde_json::Value>(text).is_ok_and(|value| value.is_object() || value.is_array())
}

/// Lower-case words. Chinese and Japanese have no spaces, so each of their characters is one.
fn words(text: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}\p{Hiragana}\p{Katakana}]+")
            .expect("a constant")
    });
    WORD.find_iter(text).map(|word| word.as_str().to_lowercase()).collect()
}

/// The harmonic mean of the words' precision and recall.
pub(super) fn word_f1(text: &str, reference: &str) -> f64 {
    let (found, wanted) = (words(text), words(reference));
    let mut unmatched = HashMap::<&str, isize>::new();
    wanted.iter().for_each(|word| *unmatched.entry(word).or_default() += 1);
    let mut shared = 0.0;
    for word in &found {
        let left = unmatched.entry(word).or_default();
        *left -= 1;
        shared += f64::from(*left >= 0);
    }
    2.0 * shared / (found.len() + wanted.len()).max(1) as f64
}
