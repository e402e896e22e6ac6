//! What happened to rows that did not pass through unchanged.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Origin, printable};

/// The most rows that a warning names.
pub(crate) const MAX_NAMED_ROWS: usize = 1000;

/// Something that happened to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WarningKind {
    /// Left out as unreadable.
    Invalid,
    /// Left out for `label: false`.
    LabelFalse,
    /// Left out for having no text.
    Blank,
    /// Left out as too long.
    TooLong,
    /// Left out because truncation would leave nothing to learn.
    AnswerCutOff,
    /// Truncated.
    Truncated,
    /// A bare prompt that lost its start.
    PromptTruncated,
    /// Raw text, split into chunks.
    Chunked,
    /// Has an assistant turn, or a part of one, with a flag such as `weight: 0`.
    MutedTurn,
    /// Has an assistant turn with no text.
    EmptyAnswer,
    /// The template drops the reasoning of earlier turns.
    EarlierReasoningDiscarded,
    /// Has reasoning that is not supervised, as the generation prompt turns thinking off.
    ReasoningMasked,
    /// The template drops an answer or a tool call. Such a row is invalid, except in a stored run.
    AnswerDiscarded,
    /// The template drops the last turn's reasoning. Such a row is invalid, except in a stored run.
    ReasoningDiscarded,
    /// The template drops the system prompt or the tools.
    ContextDiscarded,
    /// A message holds the text of a special token.
    SpecialTokenInText,
    /// A pair whose two answers are the same.
    IdenticalPair,
    /// A pair, of which supervised training uses the chosen answer.
    ChosenOnly,
    /// Has no place for the system prompt that was given.
    SystemPromptUnused,
    /// The same tokens as an earlier example.
    Duplicate,
    /// An evaluation example that is in the training set too.
    Overlap,
}

impl WarningKind {
    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::Invalid => "skipped as invalid",
            Self::LabelFalse => "left out for `label: false`; --method kto learns from such rows",
            Self::Blank => "left out for having no text",
            Self::TooLong => "left out as longer than --max-length (for GRPO, --max-prompt-length)",
            Self::AnswerCutOff => {
                "left out because --max-length cuts off the whole answer; raise it, or use --truncation left"
            }
            Self::Truncated => "cut to --max-length",
            Self::PromptTruncated => "cut to --max-length at the start, which keeps the generation prompt",
            Self::Chunked => "split into chunks of --max-length",
            Self::MutedTurn => "with a turn or a part that is not trained on, for a flag such as `weight: 0`",
            Self::EmptyAnswer => "with an empty answer, which teaches the model to say nothing",
            Self::EarlierReasoningDiscarded => {
                "whose earlier turns lose their reasoning in the chat template; --split-turns trains on all of it"
            }
            Self::ReasoningMasked => {
                "with reasoning that is not trained on, as thinking is off; --enable-thinking turns it on"
            }
            Self::AnswerDiscarded => {
                "with an answer or tool calls that the chat template discards; give a --chat-template that prints \
                 them"
            }
            Self::ReasoningDiscarded => {
                "with reasoning that the chat template discards; give a --chat-template that prints it, or \
                 name the turn's key in --ignore-columns, as in --ignore-columns reasoning_content"
            }
            Self::ContextDiscarded => {
                "with a system prompt or tools that the chat template discards; give a --chat-template that \
                 prints them"
            }
            Self::SpecialTokenInText => {
                "with a special token in a message, which the model sees as that token"
            }
            Self::IdenticalPair => "whose chosen and rejected answers are the same, which teaches nothing",
            Self::ChosenOnly => {
                "with a preference pair, of which only the chosen answer is used without --method dpo"
            }
            Self::SystemPromptUnused => {
                "without --system-prompt, having a system turn already or being plain text with no template"
            }
            Self::Duplicate => "repeating an earlier example",
            Self::Overlap => "also in the training data, which flatters the evaluation",
        }
    }
}

/// A row that a warning is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NamedRow {
    /// Where it is.
    #[serde(flatten)]
    pub origin: Origin,
    /// Why it was skipped, if it is invalid.
    pub cause: Option<String>,
}

impl fmt::Display for NamedRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.origin)?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {}", printable(cause)))
    }
}

/// The rows to which one thing happened.
///
/// It displays as a count and the first few rows; `{:#}` lists all of [`rows`](Self::rows).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Warning {
    /// What happened.
    pub kind: WarningKind,
    /// To how many rows.
    pub count: u64,
    /// The first thousand of them.
    pub rows: Vec<NamedRow>,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.count == 1 { "" } else { "s" };
        write!(f, "{} row{plural} {}", self.count, self.kind.explanation())?;
        let shown = match self.kind {
            _ if f.alternate() => MAX_NAMED_ROWS,
            WarningKind::Invalid | WarningKind::AnswerCutOff => 10,
            _ => 3,
        };
        self.rows.iter().take(shown).try_for_each(|row| write!(f, "\n  {row}"))?;
        match self.count - self.rows.len().min(shown) as u64 {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}
