//! What becomes of sequences longer than the limit.

use crate::store::Tally;
use crate::{DataError, DataOptions, Result, Sequence, Task, Truncation, WarningKind};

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
        (truncation, Task::Prompts)
            if truncation == Truncation::Left || options.legacy_rows && truncation != Truncation::Drop =>
        {
            warnings.push(WarningKind::PromptTruncated);
            return Ok(Some(sides.iter().map(|side| side.window(excess, limit)).collect()));
        }
        // A prompt's start is its system prompt, and its end is what the model continues.
        (Truncation::Drop, _) | (_, Task::Prompts) => {
            warnings.push(WarningKind::TooLong);
            return Ok(None);
        }
        (Truncation::Auto | Truncation::Right, _) => 0,
        // Both sides lose the same tokens, and keep one to predict their answers from.
        (Truncation::Left, Task::Preference | Task::Labelled) => {
            excess.min(sides[0].prompt_len().saturating_sub(1))
        }
        (Truncation::Left, Task::Supervised | Task::AnswersOrPrompts) => excess,
    };
    let cut: Vec<_> = sides.iter().map(|side| side.window(start, limit)).collect();
    let useless = cut.iter().any(|side| side.targets() == 0) || matches!(&cut[..], [a, b] if a == b);
    warnings.push(if useless { WarningKind::AnswerCutOff } else { WarningKind::Truncated });
    Ok((!useless).then_some(cut))
}

/// Refuses training data of which most rows lose their end token, unless that was asked for.
pub(crate) fn check_end_tokens(tally: &Tally, options: &DataOptions) -> Result<()> {
    let (cut, rows) = (tally.cut_rows, tally.answered_rows);
    if options.truncation != Truncation::Auto || options.legacy_rows || 2 * cut <= rows {
        return Ok(());
    }
    let cause = format!(
        "{cut} of {rows} rows are longer than {} tokens and would lose their end, so the model would not learn to \
         stop. Give --max-length {}, which fits them all; or --truncation drop to leave them out, or --truncation \
         right to cut them anyway",
        options.max_length, tally.longest
    );
    Err(DataError::Option { option: "max-length", cause })
}
