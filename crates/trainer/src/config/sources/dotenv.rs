//! `.env` files, as python-dotenv reads them. They often hold secrets, so no message quotes one.

use adotenv::ResolvedSegmentKind::Variable;
use adotenv::{Dialect, ExpandOptions, ReferenceRules, ResolvedSegment, ResolvedSegmentKind, Unresolved};

/// For all that filling in references builds, which holds each value a few times.
const MAX_EXPANDED_BYTES: usize = 8 << 20;

/// Each name with its value. An empty value leaves its setting unset.
pub(super) fn parse(text: &str) -> Result<Vec<(String, String)>, String> {
    let document = adotenv::parse_strict_with(text, Dialect::PYTHON_DOTENV)
        .map_err(|fault| format!("line {}: {}; write NAME=value", fault.line(), fault.message()))?;
    let options = ExpandOptions::compose()
        .with_rules(ReferenceRules::COMPOSE.with_single_quotes(true))
        .with_unresolved(Unresolved::Keep)
        .with_max_output_bytes(MAX_EXPANDED_BYTES);
    let resolved = document
        .resolve(|name| std::env::var(name).ok(), &options)
        .map_err(|_| "its references are too long or too deep, or one that is required is not set")?;
    // Only `${NAME}` is a reference, and it is empty if the name is not set. Any other dollar is text.
    let part = |part: &ResolvedSegment| match &part.kind {
        Variable { reference, .. } if !text[reference.clone()].starts_with("${") => {
            text[reference.clone()].to_owned()
        }
        ResolvedSegmentKind::Unresolved { .. } if part.value.starts_with("${") => String::new(),
        _ => part.value.clone(),
    };
    let entries = resolved
        .entries()
        .iter()
        .map(|entry| (entry.key.clone(), entry.segments.iter().map(part).collect::<String>()));
    Ok(entries.filter(|(_, value)| !value.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn reads_quotes_comments_and_references() {
        let text = "# note\nDEBUG\nexport PATH\n\nexport\tA = a b, c # why\nB='x # y'\nC=\"two\nlines\\t\\\"\" # why\nD=C:\\new#1\nE=\nF=${A}/${NOT_SET_ANYWHERE:-z}\nG=${NOT_SET_ANYWHERE}\nH=$5, $A or $NOT_SET_ANYWHERE";
        let found: Vec<_> =
            parse(text).unwrap().into_iter().map(|(key, value)| format!("{key}={value}")).collect();
        let expected = [
            "A=a b, c",
            "B=x # y",
            "C=two\nlines\t\"",
            "D=C:\\new#1",
            "F=a b, c/z",
            "H=$5, $A or $NOT_SET_ANYWHERE",
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_fault_names_its_line_and_quotes_nothing() {
        for text in ["A=1\na secret", "A=1\nB=\"secret", "A=1\nB='a'secret", "A=1\nmy secret=2"] {
            let message = parse(text).err().unwrap();
            assert!(message.starts_with("line 2: ") && !message.contains("secret"), "{message}");
        }
    }

    #[test]
    fn references_are_bounded_over_the_whole_file() {
        let copies = |count| format!("A={}\n{}", "x".repeat(1 << 10), "B=${A}\n".repeat(count));
        assert_eq!(parse(&copies(1024)).unwrap().len(), 1025);
        assert!(parse(&copies(8192)).err().unwrap().contains("too long"));
    }

    #[test]
    fn any_text_gives_settings_or_a_line_number() {
        let (mut rng, pieces) = (
            rand::rngs::StdRng::seed_from_u64(0),
            ["A", "=", "\n", "\"", "'", "\\", "${", "}", " ", "#", "é", "export "],
        );
        for _ in 0..20_000 {
            let text: String =
                (0..rng.random_range(0..12)).map(|_| pieces[rng.random_range(0..pieces.len())]).collect();
            assert!(parse(&text).err().is_none_or(|message| message.starts_with("line ")), "{text:?}");
        }
    }
}
