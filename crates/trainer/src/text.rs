//! Numbers and options as messages show them.

use serde_json::Value;

/// `1234567` as `1,234,567`.
pub(crate) fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// Bytes in MiB or GiB.
pub(crate) fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        small @ ..1024.0 => format!("{small:.0} MiB"),
        large => format!("{:.2} GiB", large / 1024.0),
    }
}

/// `word` as a shell takes it.
pub(crate) fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), String::from)
}

/// An option and its stored value, as they would be typed.
pub(crate) fn flag(name: &str, value: &Value) -> String {
    fn words(value: &Value) -> String {
        match value {
            Value::String(text) => quoted(text),
            Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(" "),
            other => quoted(other.to_string().trim_end_matches(".0")),
        }
    }
    format!("--{} {}", name.replace('_', "-"), words(value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_shell_splits_a_flag_into_the_words_that_were_typed() {
        let words = |name, value| shlex::split(&flag(name, &value)).unwrap();
        assert_eq!(words("eval_split", json!(40.0)), ["--eval-split", "40"]);
        assert_eq!(words("beta", json!(0.05)), ["--beta", "0.05"]);
        assert_eq!(words("columns", json!("question={a}: $b's")), ["--columns", "question={a}: $b's"]);
        assert_eq!(words("ignore_columns", json!(["*", "a b"])), ["--ignore-columns", "*", "a b"]);
    }
}
