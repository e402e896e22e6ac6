//! A rendered prompt, cut back into turns at its template's markers.

/// The words by which templates say who speaks, and who that is.
const ROLES: [(&str, &str); 9] = [
    ("system", "system"),
    ("system_prompt", "system"),
    ("developer", "developer"),
    ("user", "user"),
    ("inst", "user"),
    ("assistant", "assistant"),
    ("model", "assistant"),
    ("tool", "tool"),
    ("ipython", "tool"),
];
/// The markers that are not between `<|` and `|>`.
const OTHER_MARKERS: [&str; 14] = [
    "<s>",
    "</s>",
    "<bos>",
    "<eos>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<|turn>",
    "<turn|>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[gMASK]",
    "<sop>",
];

fn role(word: &str) -> Option<&'static str> {
    ROLES.iter().find(|(own, _)| own.eq_ignore_ascii_case(word)).map(|(_, role)| *role)
}

/// The marker that `text` starts with.
fn marker(text: &str) -> Option<&str> {
    let barred = || {
        let name = text.strip_prefix("<|")?;
        let length = name.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?;
        name[length..].starts_with("|>").then(|| &text[..length + 4])
    };
    OTHER_MARKERS.into_iter().find(|own| text.starts_with(own)).or_else(barred)
}

/// Who speaks and what is said, without empty turns. A text with no turns is one, with no speaker.
pub(crate) fn turns(prompt: &str) -> Vec<(Option<&'static str>, String)> {
    let (mut turns, mut rest) = (vec![(None, String::new())], prompt);
    while let Some(next) = rest.chars().next() {
        let (_, said) = turns.last_mut().expect("there is a first");
        let Some(found) = marker(rest) else {
            said.push(next);
            rest = &rest[next.len_utf8()..];
            continue;
        };
        rest = &rest[found.len()..];
        let word = rest.split(['\n', '<']).next().unwrap_or_default();
        let name = found.trim_matches(|c| "<|>[]".contains(c));
        if let Some(speaker) = role(name).or((found == "[/INST]").then_some("assistant")) {
            turns.push((Some(speaker), String::new()));
        } else if let Some(speaker) = role(word) {
            turns.push((Some(speaker), String::new()));
            rest = &rest[word.len()..];
        } else if !said.trim().is_empty() && !rest.trim().is_empty() && marker(rest.trim_start()).is_none() {
            // In the middle of a turn it is a token like any other.
            said.push_str(found);
        }
    }
    let trimmed = turns.into_iter().map(|(speaker, said)| (speaker, said.trim().to_owned()));
    trimmed.filter(|(_, said)| !said.is_empty()).collect()
}
