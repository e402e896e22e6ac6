//! Files to rows. Readers stream where the format allows, so a file may be larger than memory.

mod arrow;
mod guard;
mod header;
mod input;
mod json;
mod parquet;
mod prose;
mod table;
mod text;
mod workbook;

use std::io::{Read, Seek};
use std::path::Path;

use serde_json::{Map, Value};

use crate::cell::holds_turns;
use crate::error::excerpt;
use crate::field::Field;
use crate::{DataError, DataOptions, Result, literal};
use text::Text;

pub(crate) use input::is_pipe;
pub use input::open_file;

/// The most bytes in a row.
pub(crate) const MAX_ROW_BYTES: usize = 16 << 20;
/// The most bytes in a file of a format that must be read whole.
const MAX_WHOLE_BYTES: usize = 1 << 30;
/// The most levels of lists and objects in a row. It is serde_json's limit.
const MAX_DEPTH: usize = 127;

const NOT_UTF8: &str =
    "the text is not UTF-8; save the file as UTF-8, or name its encoding, as in --encoding windows-1252";

pub(crate) const DATA_EXTENSIONS: [&str; 9] =
    ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "arrow", "feather", "xlsx"];
/// Of markup and source code, which is raw text whatever it looks like.
pub(crate) const TEXT_EXTENSIONS: [&str; 58] = [
    "md", "markdown", "mdx", "rst", "adoc", "org", "tex", "html", "htm", "css", "scss", "xml", "yaml", "yml",
    "toml", "c", "h", "cc", "cpp", "hpp", "cu", "cs", "go", "java", "kt", "scala", "swift", "m", "rs", "zig",
    "py", "pyi", "rb", "php", "pl", "lua", "r", "js", "mjs", "jsx", "ts", "tsx", "vue", "svelte", "dart",
    "sh", "bash", "ps1", "sql", "hs", "ml", "ex", "exs", "erl", "clj", "lisp", "sol", "f90",
];

pub(crate) trait Reader: Send {
    /// An error means that no later row can be found either. A fault within one row is in that row.
    fn next_row(&mut self) -> Result<Option<RawRow>>;

    /// About how many of the file's bytes have been read.
    fn position(&self) -> u64;
}

/// A row that has been found, and is parsed later, on any thread.
pub(crate) struct RawRow {
    pub line: u64,
    /// About how many bytes it takes.
    pub size: usize,
    body: Result<Body, String>,
}

enum Body {
    Json(Vec<u8>),
    /// A row of a table, where a cell may spell out a list of turns.
    Cells(Map<String, Value>),
}

fn too_large() -> String {
    format!("the row is larger than {} MiB; split it", MAX_ROW_BYTES >> 20)
}

impl RawRow {
    fn new(line: u64, size: usize, body: Result<Body, String>) -> Self {
        Self { line, size, body: if size > MAX_ROW_BYTES { Err(too_large()) } else { body } }
    }

    fn json(line: u64, bytes: Vec<u8>) -> Self {
        Self::new(line, bytes.len(), Ok(Body::Json(bytes)))
    }

    pub fn parse(self) -> Result<Map<String, Value>, String> {
        match self.body? {
            Body::Json(bytes) => match json::parse(&bytes, self.line)? {
                Value::Object(columns) => Ok(columns),
                turns @ Value::Array(_) if holds_turns(&turns) => {
                    Ok(Map::from_iter([("messages".into(), turns)]))
                }
                other => Err(format!("a row must be a JSON object, not {}", excerpt(&other.to_string()))),
            },
            Body::Cells(mut cells) => {
                // The columns that only ever hold structures are parsed where they are read.
                let is_text = |name: &str| {
                    !matches!(Field::of_column(name), Some(Field::Messages | Field::Tools | Field::Text))
                };
                for cell in cells.iter_mut().filter(|(name, _)| is_text(name)).map(|cell| cell.1) {
                    let spelled = cell.as_str().filter(|text| text.starts_with(['[', '{']));
                    if let Some(turns) =
                        spelled.and_then(|text| literal::parse(text).ok()).filter(holds_turns)
                    {
                        *cell = turns;
                    }
                }
                Ok(cells)
            }
        }
    }
}

/// The rows of a file that was read whole.
struct Listed<Rows> {
    rows: Rows,
    file_bytes: u64,
}

impl<Rows: Iterator<Item = RawRow> + Send> Reader for Listed<Rows> {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        Ok(self.rows.next())
    }

    fn position(&self) -> u64 {
        self.file_bytes
    }
}

/// The name's ending in lower case, that of a compression aside.
pub(crate) fn extension(path: &Path) -> String {
    dataset_layout::extension(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// Opens a file with the reader that its content, or else its name, calls for.
pub(crate) fn open(path: &Path, options: &DataOptions) -> Result<Box<dyn Reader>> {
    let (mut magic, mut file) = (Vec::new(), open_file(path)?);
    (&file).take(32).read_to_end(&mut magic).and_then(|_| file.rewind()).map_err(DataError::io(path))?;
    let ending = extension(path);
    let foreign = match magic.as_slice() {
        [b'P', b'A', b'R', b'1', ..] => return Ok(Box::new(parquet::Rows::new(path, file)?)),
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] => return Ok(Box::new(arrow::Rows::of_file(path, file)?)),
        [0xff, 0xff, 0xff, 0xff, ..] => return Ok(Box::new(arrow::Rows::of_stream(path, file)?)),
        [b'P', b'K', 3, 4, ..] => return workbook::open(path, file, options),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            Some("an old or an encrypted Office file; save it as .xlsx, CSV or text")
        }
        [b'%', b'P', b'D', b'F', b'-', ..] => Some("a PDF; save its text as a .txt file"),
        head if head.starts_with(b"version https://git-lfs") => {
            Some("a Git LFS pointer, not the data; run `git lfs pull`")
        }
        _ if ending == "parquet" => Some("not Parquet, despite its name; fetch it again"),
        _ if ending == "arrow" || ending == "xlsx" => Some("not what its name says; fetch it again"),
        _ => None,
    };
    if let Some(what) = foreign {
        return Err(DataError::file(path, format!("this is {what}")));
    }

    let text = Text::open(path, options)?;
    let head = text.head().trim_ascii_start();
    // Further on, a NUL may be part of a cell.
    if head.iter().take_while(|byte| !b"\r\n".contains(byte)).any(|byte| *byte == 0) {
        let cause =
            "this is not text, or is UTF-16 without a byte-order mark; for that, give --encoding utf-16le";
        return Err(DataError::file(path, cause));
    }
    // Prose may start with a bracket too.
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    let is_json = matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'\'')) | (Some(b'['), Some(b'{' | b'['))
    );
    Ok(match ending.as_str() {
        "json" | "jsonl" | "ndjson" => json::open(text, options)?,
        "csv" | "tsv" | "tab" | "psv" => Box::new(table::Rows::new(text, options)?),
        _ if TEXT_EXTENSIONS.contains(&ending.as_str()) => Box::new(prose::Rows(text)),
        _ if is_json => json::open(text, options)?,
        _ if table::has_header(&text, options) => Box::new(table::Rows::new(text, options)?),
        _ => Box::new(prose::Rows(text)),
    })
}
