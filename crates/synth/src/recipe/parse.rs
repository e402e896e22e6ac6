//! Reading replies. Models wrap JSON in talk and fences, break its rules, or write labels instead.
//! All of that is read, but nothing is guessed, and no answer that was cut off is used.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::{Answer, TOPICS_IN_A_PLAN};
use crate::Reply;

/// Bounds the search for JSON in a reply that is full of braces.
const MAX_OPENINGS: usize = 64;
const MAX_TOPIC_BYTES: usize = 600;
const TAGS: [&str; 4] = ["<reasoning>", "</reasoning>", "<answer>", "</answer>"];
/// LaTeX commands that JSON would read as a tab or a line break, and then as no word.
const LATEX: [&str; 16] = [
    "times",
    "text{",
    "textbf",
    "theta",
    "tfrac",
    "tilde",
    "triangle",
    "neq",
    "nabla",
    "notin",
    "right",
    "rightarrow",
    "rho",
    "rangle",
    "rceil",
    "rfloor",
];

/// Whether `rest`, which follows a backslash, starts with the whole of such a command.
fn is_latex(rest: &str) -> bool {
    LATEX.iter().any(|command| {
        let is_whole = |after: &str| command.ends_with('{') || !after.starts_with(char::is_alphabetic);
        rest.strip_prefix(command).is_some_and(is_whole)
    })
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a constant")
}

/// The reply without a thinking model's thoughts.
fn without_thinking(reply: &Reply) -> &str {
    let text = reply.text.trim();
    match text.split_once("</think>") {
        Some((thought, rest)) if thought.starts_with("<think>") => rest.trim(),
        // A template may have opened the block itself. Within a line, the tag is only being talked about.
        Some((thought, rest))
            if !thought.contains("<think>")
                && (thought.is_empty() || thought.ends_with('\n') || rest.starts_with('\n')) =>
        {
            rest.trim()
        }
        None if text.starts_with("<think>") => "",
        _ => text,
    }
}

fn complete_text(reply: &Reply) -> Option<&str> {
    (!reply.is_cut_off).then(|| without_thinking(reply))
}

fn non_empty(text: &str) -> Option<String> {
    let text = text.trim();
    text.chars().any(|c| !c.is_whitespace() && !".…\"".contains(c)).then(|| text.to_owned())
}

/// The object that `text` starts with as strict JSON, and its length in `text`. Mends raw line
/// breaks and stray backslashes in strings, and commas before a closing bracket. Beside a stray
/// backslash, a `\n` or `\t` before a small letter could be either thing, and nothing is read.
fn repaired_json(text: &str) -> Option<(String, usize)> {
    let (mut json, mut depth, mut is_in_string) = (String::new(), 0, false);
    let (mut has_stray, mut has_doubtful) = (false, false);
    let mut chars = text.char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        match c {
            '\\' if is_in_string => {
                let rest = &text[at + 1..];
                let is_code = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
                // `\b` and `\f` are far likelier to start LaTeX's `\boxed` and `\frac`.
                let is_space = rest.starts_with(['n', 'r', 't']) && !is_latex(rest);
                let is_escape = is_space
                    || rest.starts_with(['"', '\\', '/'])
                    || rest.starts_with('u') && rest.get(1..5).is_some_and(is_code);
                has_stray |= !is_escape;
                has_doubtful |= is_space && rest[1..].starts_with(|c: char| c.is_ascii_lowercase());
                json.extend(['\\', chars.next_if(|_| is_escape).map_or('\\', |(_, escaped)| escaped)]);
                continue;
            }
            '\0'..' ' if is_in_string => {
                json += &format!("\\u{:04x}", u32::from(c));
                continue;
            }
            '"' => is_in_string = !is_in_string,
            '{' | '[' if !is_in_string => depth += 1,
            '}' | ']' if !is_in_string => {
                json.truncate(json.trim_end().trim_end_matches(',').len());
                depth -= 1;
            }
            _ => {}
        }
        json.push(c);
        if depth == 0 {
            return (!(has_stray && has_doubtful)).then_some((json, at + c.len_utf8()));
        }
    }
    None
}

/// The last object in `text` that has `name`, with its keys in lower case.
fn object_with(mut text: &str, name: &str) -> Option<Map<String, Value>> {
    let mut found = None;
    for _ in 0..MAX_OPENINGS {
        let Some(start) = text.find('{') else { break };
        let object = repaired_json(&text[start..]).and_then(|(json, length)| {
            let object: Map<String, Value> = serde_json::from_str(&json).ok()?;
            let object: Map<_, _> =
                object.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
            object.contains_key(name).then_some((object, length))
        });
        text = &text[start + object.as_ref().map_or(1, |(_, length)| *length)..];
        found = object.map(|(object, _)| object).or(found);
    }
    found
}

/// A value as text. A list of strings is its lines.
fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => non_empty(text),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            non_empty(&items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n"))
        }
        other => Some(other.to_string()),
    }
}

/// Whether `text` set out to be JSON, in which case it must not pass for prose.
fn is_broken_json(text: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^(```(json)?\s*)?\{|\{\s*"\w+"\s*:"#));
    START.is_match(text)
}

/// The topics that are whole, even in a reply that was cut off.
pub(super) fn topics(reply: &Reply) -> Option<Vec<String>> {
    static QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#"("(?:[^"\\]|\\.)*")\s*(:)?"#));
    static ITEM: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])[ \t]+(.+)\n"));
    let text = without_thinking(reply);
    let first_text = |item: &Value| match item {
        Value::Object(fields) => fields.values().find_map(Value::as_str).map(String::from),
        other => other.as_str().map(String::from),
    };
    let mut topics: Vec<String> = match object_with(text, "topics") {
        Some(object) => object["topics"].as_array()?.iter().filter_map(first_text).collect(),
        None => {
            let list = text.split_once('[').map_or("", |(_, rest)| rest);
            let items = QUOTED.captures_iter(list).filter(|found| found.get(2).is_none());
            items.filter_map(|found| serde_json::from_str(&found[1]).ok()).collect()
        }
    };
    if topics.is_empty() {
        let lines = format!("{text}{}", if reply.is_cut_off { "" } else { "\n" });
        topics.extend(ITEM.captures_iter(&lines).map(|found| found[1].replace("**", "")));
    }
    let usable =
        topics.iter().filter_map(|topic| non_empty(topic)).filter(|topic| topic.len() <= MAX_TOPIC_BYTES);
    Some(usable.take(TOPICS_IN_A_PLAN).collect::<Vec<_>>()).filter(|topics| !topics.is_empty())
}

pub(super) fn instruction(reply: &Reply) -> Option<String> {
    static LEAD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?i)^((sure|certainly|okay|here)\b[^\n]*:\s*\n)?\s*(\**(instruction|message|question|user)\**:\**)?",
        )
    });
    if let Some(object) = object_with(without_thinking(reply), "instruction") {
        return non_empty(object["instruction"].as_str()?);
    }
    let text = LEAD.replace(complete_text(reply).filter(|text| !is_broken_json(text))?, "");
    let unquoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    non_empty(unquoted.filter(|inner| !inner.contains('"')).unwrap_or(&text))
}

pub(super) fn plain_answer(reply: &Reply) -> Option<Answer> {
    Some(Answer { reasoning: None, answer: non_empty(complete_text(reply)?)? })
}

/// An answer that was asked for as JSON, and may have come bare.
pub(super) fn wrapped_answer(reply: &Reply) -> Option<Answer> {
    match object_with(without_thinking(reply), "answer") {
        Some(object) => Some(Answer { reasoning: None, answer: as_text(&object["answer"])? }),
        None => plain_answer(reply).filter(|bare| !bare.answer.contains("\"answer\"")),
    }
}

pub(super) fn reasoned_answer(reply: &Reply) -> Option<Answer> {
    static TAGGED: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?is)<reasoning>(.*)</reasoning>\s*<answer>(.*)</answer>"));
    static LABELLED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(?is)^(?:\**reasoning\**:\**)?(.*)\n[\s*#]*(?:final )?answer\**:\**(.*)$")
    });
    let (reasoning, answer) = match object_with(without_thinking(reply), "answer") {
        Some(object) => (as_text(object.get("reasoning")?)?, as_text(&object["answer"])?),
        None => {
            let prose = complete_text(reply).filter(|text| !is_broken_json(text));
            let found = TAGGED.captures(without_thinking(reply)).or_else(|| LABELLED.captures(prose?))?;
            (non_empty(&found[1])?, non_empty(&found[2])?)
        }
    };
    let has_tag = TAGS.iter().any(|tag| reasoning.contains(tag) || answer.contains(tag));
    (!has_tag).then_some(Answer { reasoning: Some(reasoning), answer })
}

/// The score and its reason. A score on another scale is no score.
pub(crate) fn verdict(reply: &Reply) -> Option<(u8, String)> {
    const NUMBER: &str = r"(-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*(\d+))?";
    static BARE: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^{NUMBER}$")));
    static LABELLED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(&format!(r#"(?i)\b(?:score|rating)["'*]*\s*(?:[:=]|is|of)[\s"'*]*{NUMBER}"#))
    });
    static REASON: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?i)^\W*reason["'*]*\s*:"#));
    let score = |found: &regex::Captures<'_>| {
        let (number, scale) =
            (found[1].parse::<f64>().ok()?, found.get(2).map_or("4", |scale| scale.as_str()));
        (0..=4).find(|score| f64::from(*score) == number && scale == "4")
    };
    if let Some(object) = object_with(without_thinking(reply), "score") {
        let reason =
            ["reason", "reasoning", "explanation"].iter().find_map(|name| as_text(object.get(*name)?));
        return Some((score(&BARE.captures(&as_text(&object["score"])?)?)?, reason?));
    }
    let text = complete_text(reply)?;
    let mut scores = LABELLED.captures_iter(text).map(|found| score(&found));
    let first = scores.next()??;
    let rest = LABELLED.replace_all(text, "");
    let reason = REASON.replace(&rest, "");
    let reason = non_empty(reason.trim_matches(|c: char| c.is_whitespace() || "{}\"'*,`".contains(c)))?;
    scores.all(|other| other == Some(first)).then_some((first, reason))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use serde_json::json;

    use super::*;

    fn said(text: &str) -> Reply {
        Reply::new("m", text)
    }

    fn cut(text: &str) -> Reply {
        Reply { is_cut_off: true, ..said(text) }
    }

    #[test]
    fn topics_are_read_from_any_list_and_a_torn_one_is_left_out() {
        for reply in [
            said("Sure!\n```json\n{\"Topics\": [\"tides\", \"the moon\",],}\n```"),
            said(r#"<think>{"topics": ["no"]}</think>["tides", "the moon"]"#),
            said(r#"{"topics": [{"name": "tides", "level": "easy"}, {"name": "the moon"}]}"#),
            said("Some topics:\n1. **tides**\n2) the moon"),
            cut(r#"{"topics": ["tides", "the moon", "ecli"#),
            cut("- tides\n- the moon\n- ecli"),
        ] {
            assert_eq!(topics(&reply).unwrap(), ["tides", "the moon"], "{reply:?}");
        }
        for text in ["", "I cannot help with that.", r#"{"topics": []}"#, "<think>\n- tides\n"] {
            assert_eq!(topics(&said(text)), None, "{text}");
        }
    }

    #[test]
    fn an_instruction_loses_its_wrapping_and_broken_json_is_not_one() {
        for text in [r#"{"instruction": " Why? "}"#, "Sure, here it is:\n\n\"Why?\"", "**Question:** Why?"] {
            assert_eq!(instruction(&said(text)).as_deref(), Some("Why?"), "{text}");
        }
        for reply in [cut("Why do"), said(r#"{"instruction": "Why"#), said(r#"{"instruction": "..."}"#)] {
            assert_eq!(instruction(&reply), None, "{reply:?}");
        }
    }

    #[test]
    fn reasoning_is_read_in_three_forms_and_latex_survives() {
        for text in [
            "{\"reasoning\": \"\\(\\frac{8}{2}\\)\nis 4\", \"answer\": 4}",
            r#"{"reasoning": ["\\(\\frac{8}{2}\\)", "is 4"], "answer": "4"}"#,
            "<reasoning>\\(\\frac{8}{2}\\)\nis 4</reasoning>\n<answer> 4 </answer>",
            "Reasoning: \\(\\frac{8}{2}\\)\nis 4\n\n**Final answer:** 4",
        ] {
            let found = reasoned_answer(&said(text)).unwrap().text();
            assert_eq!(found, "<reasoning>\\(\\frac{8}{2}\\)\nis 4</reasoning><answer>4</answer>", "{text}");
        }
        for reply in [
            said("4"),
            said(r#"{"answer": "4"}"#),
            said(r#"{"reasoning": "so <answer>5</answer>", "answer": "4"}"#),
            cut("It is half of 84.\nAnswer: 4"),
        ] {
            assert_eq!(reasoned_answer(&reply), None, "{reply:?}");
        }
    }

    #[test]
    fn latex_never_becomes_a_tab_or_a_line_break() {
        let answer = |text: &str| wrapped_answer(&said(text)).map(|found| found.answer);
        assert_eq!(answer(r#"{"answer": "2 \times 3 \neq 5\nSo 6"}"#).unwrap(), "2 \\times 3 \\neq 5\nSo 6");
        assert_eq!(answer(r#"{"answer": "Bring:\nequipment"}"#).unwrap(), "Bring:\nequipment");
        assert_eq!(answer(r#"{"answer": "if a:\n\tuse(b)"}"#).unwrap(), "if a:\n\tuse(b)");
        assert_eq!(answer(r#"{"answer": "\(x \to \nu\)"}"#), None);
    }

    #[test]
    fn thoughts_go_and_talk_of_their_tag_stays() {
        for text in ["<think>Hm</think>Yes", "Hm\n</think>Yes", "Hm</think>\n\nYes"] {
            assert_eq!(without_thinking(&said(text)), "Yes", "{text}");
        }
        assert_eq!(without_thinking(&said("It ends at </think>, a tag.")), "It ends at </think>, a tag.");
    }

    #[test]
    fn a_score_is_read_or_refused_but_never_guessed() {
        for text in [
            r#"{"reason": "Good.", "score": 3}"#,
            r#"It says {"score": 4, "reason": "me"}. So: {"score": "3/4", "explanation": "Good."}"#,
            "**Score:** 3 out of 4\n**Reason:** Good.",
            "Good.\nScore: 3.0",
            "{'reason': 'Good.', 'score': 3}",
        ] {
            assert_eq!(verdict(&said(text)), Some((3, "Good.".into())), "{text}");
        }
        for score in ["5", "-1", "2.5", "3/10", "30", "high", "3, or a score of 1"] {
            assert_eq!(verdict(&said(&format!("Good. Score: {score}"))), None, "{score}");
            assert_eq!(
                verdict(&said(&json!({"reason": "Good.", "score": score}).to_string())),
                None,
                "{score}"
            );
        }
        assert_eq!(verdict(&said(r#"{"score": 3}"#)), None);
        assert_eq!(verdict(&cut("Good. Score: 1")), None);
    }

    #[test]
    fn sound_json_is_read_exactly_and_nothing_panics() {
        let pieces =
            ["{", "}", "[", "]", "\"", "\\", ",", ":", "\n", " ", "é", "u", "f", "3", "score", "\"answer\""];
        let mut rng = rand::rngs::StdRng::seed_from_u64(0);
        for _ in 0..5_000 {
            let text: String =
                (0..rng.random_range(0..16)).map(|_| pieces[rng.random_range(0..pieces.len())]).collect();
            let (wrapped, bare) = (format!("x{text}x"), said(&text));
            let found = wrapped_answer(&said(&format!("Here: {}", json!({"answer": wrapped}))));
            assert_eq!(found.unwrap().answer, wrapped);
            drop((topics(&bare), instruction(&bare), reasoned_answer(&bare), verdict(&bare)));
            assert_eq!(plain_answer(&cut(&wrapped)), None);
        }
    }
}
