//! What becomes of sequences longer than the limit.

use crate::{DataOptions, Sequence, Task, Truncation, WarningKind};

/// Raw text in pieces of at most `max_length` tokens.
pub(crate) fn chunks(text: &Sequence, max_length: usize) -> Vec<Sequence> {
    let starts = (0..text.len()).step_by(max_length);
    // A last token on its own would be predicted by nothing, so the one before it is repeated.
    starts.map(|start| text.window(start.min(text.len().saturating_sub(2)), max_length)).collect()
}

/// Fits the one or two sides of an example. Returns `None`, with a warning, if it must be left out.
pub(crate) fn fit(
    sides: Vec<Sequence>,
    task: Task,
    options: &DataOptions,
    warnings: &mut Vec<WarningKind>,
) -> Result<Option<Vec<Sequence>>, String> {
    let (longest, limit) = (sides.iter().map(Sequence::len).max().unwrap_or(0), options.max_length);
    if longest <= limit {
        return Ok(Some(sides));
    }
    let excess = longest - limit;
    let start = match (options.truncation, task) {
        (Truncation::Error, _) => {
            return Err(format!(
                "the row takes {longest} tokens and the limit is {limit}; raise --max-length, or choose another \
                 --truncation"
            ));
        }
        (Truncation::Drop, _) => {
            warnings.push(WarningKind::TooLong);
            return Ok(None);
        }
        (_, Task::Prompts) => {
            warnings.push(WarningKind::PromptTruncated);
            return Ok(Some(sides.iter().map(|side| side.window(excess, limit)).collect()));
        }
        (Truncation::Right, _) => 0,
        // Both sides lose the same tokens, and keep one to predict their answers from.
        (Truncation::Left, Task::Preference) => excess.min(sides[0].prompt_len().saturating_sub(1)),
        (Truncation::Left, Task::Supervised) => excess,
    };
    let cut: Vec<_> = sides.iter().map(|side| side.window(start, limit)).collect();
    let useless = cut.iter().any(|side| side.targets() == 0) || matches!(&cut[..], [a, b] if a == b);
    warnings.push(if useless { WarningKind::AnswerCutOff } else { WarningKind::Truncated });
    Ok((!useless).then_some(cut))
}
