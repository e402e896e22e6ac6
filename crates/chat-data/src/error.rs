//! What can go wrong, and where in the user's files.

use std::fmt::{self, Write as _};
use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// The result of anything in this crate.
pub type Result<T, E = DataError> = std::result::Result<T, E>;

/// Why a tokenizer or a dataset cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum DataError {
    /// The system refused to read or write a file.
    #[error("{}: {error}", .path.display())]
    Io { path: PathBuf, error: io::Error },

    /// A file or folder is unusable as a whole.
    #[error("{}: {}", .path.display(), printable(.cause))]
    File { path: PathBuf, cause: String },

    /// One row is unusable. [`DataOptions::skip_invalid`](crate::DataOptions) passes over most such rows.
    #[error("{origin}: {}", printable(.cause))]
    Row { origin: Origin, cause: String },

    /// Nothing is left to learn from.
    #[error("{}: the dataset is empty: {cause}", .path.display())]
    Empty { path: PathBuf, cause: String },

    /// The chat template does not compile, or refuses a conversation.
    #[error("{}", printable(.0))]
    Template(String),

    /// The tokenizer cannot encode a text or decode a token.
    #[error("{}", printable(.0))]
    Tokenizer(String),

    /// An option has a value that makes no sense.
    #[error("--{option}: {cause}")]
    Option { option: &'static str, cause: String },
}

impl DataError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }

    pub(crate) fn file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Where a row came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Origin {
    /// The file.
    pub path: PathBuf,
    /// The line on which the row starts, from 1. In a Parquet file, the number of the row.
    pub line: u64,
    /// The row's `id` column.
    pub id: Option<String>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", printable(&self.path.to_string_lossy()), self.line)?;
        self.id.iter().try_for_each(|id| write!(f, " (id {})", printable(id)))
    }
}

/// Shows `text` with its control characters escaped, so that data cannot drive a terminal.
///
/// ```
/// assert_eq!(chat_data::printable("a\x1b[2J\n").to_string(), r"a\u{1b}[2J\n");
/// ```
pub fn printable(text: &str) -> impl fmt::Display {
    struct Printable<'a>(&'a str);
    impl fmt::Display for Printable<'_> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.chars().try_for_each(|c| {
                let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
                if c.is_control() || reorders { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
            })
        }
    }
    Printable(text)
}

/// The start of `text`, short enough for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
