//! JSON Lines, a JSON array, or one object. The content decides which, not the name.

mod document;

use serde_json::Value;

use super::text::Text;
use super::{MAX_DEPTH, MAX_ROW_BYTES, MAX_WHOLE_BYTES, NOT_UTF8, RawRow, Reader, extension};
use crate::cell::holds_turns;
use crate::error::excerpt;
use crate::{DataOptions, Result, literal};

const CUT_SHORT: &str = "the file ends in the middle of the JSON; it may be cut short";

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// A row on each line. A broken one does not hide the next.
    Lines,
    /// Rows one after another, each on several lines.
    Sequence,
    Array,
    Finished,
}

struct Rows {
    text: Text,
    layout: Layout,
}

pub(super) fn open(mut text: Text, options: &DataOptions) -> Result<Box<dyn Reader>> {
    let first = text.skip_space()?;
    let lines = text.head().split(|byte| b"\r\n".contains(byte));
    let mut lines = lines.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let (first_line, second_line) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let parsed = literal::json(&String::from_utf8_lossy(first_line));
    let goes_on = extension(&text.path) == "json" && matches!(first_line.last(), Some(b'[' | b','));
    let layout = match (first, &parsed) {
        (Some(b'['), Ok(chat)) if holds_turns(chat) => Layout::Lines,
        (Some(b'['), _) => Layout::Array,
        (_, Err(error)) if error.is_eof() && (goes_on || second_line.starts_with(b"\"")) => Layout::Sequence,
        _ => Layout::Lines,
    };
    if layout == Layout::Array {
        text.next()?;
    } else if first == Some(b'{') && (parsed.is_err() || second_line.is_empty()) {
        // A fault here is met again, and reported, when the file is read as rows.
        let (line, whole) = (text.line, read_value(&mut text, MAX_WHOLE_BYTES));
        if whole.as_ref().is_ok_and(|bytes| bytes.len() > MAX_WHOLE_BYTES) {
            let limit = MAX_WHOLE_BYTES >> 30;
            return Err(text.error(
                line,
                format!("this object is larger than {limit} GiB; save its rows as JSON Lines"),
            ));
        }
        if let Ok(bytes) = whole
            && text.skip_space()?.is_none()
        {
            return document::open(bytes, line, &text);
        }
        text = Text::open(&text.path, options)?;
    }
    Ok(Box::new(Rows { text, layout }))
}

impl Rows {
    /// The next item of the array or the sequence, if it has one more.
    fn item(&mut self) -> Result<Option<Vec<u8>>> {
        let (text, in_array) = (&mut self.text, self.layout == Layout::Array);
        if in_array && text.eat(b']')? {
            self.layout = Layout::Finished;
            return match text.skip_space()? {
                Some(_) => Err(text.error(text.line, "more follows the array; keep all rows in one array")),
                None => Ok(None),
            };
        }
        let (line, limit) = (text.line, 16 * MAX_ROW_BYTES);
        let item = read_value(text, limit)?;
        let cause = match text.skip_space()? {
            _ if item.len() > limit => return Err(text.error(line, super::too_large())),
            next if text.eat(b',')? || next == Some(b']') || !in_array => return Ok(Some(item)),
            Some(_) => "not valid JSON: a comma is missing between two rows",
            None => CUT_SHORT,
        };
        Err(text.error(text.line, cause))
    }
}

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let at_end = self.text.skip_space()?.is_none();
        let line = self.text.line;
        let bytes = match self.layout {
            Layout::Array => self.item()?,
            Layout::Finished => None,
            _ if at_end => None,
            Layout::Sequence => self.item()?,
            Layout::Lines => {
                let mut bytes = Vec::new();
                self.text.take_until(&mut bytes, |_| false)?;
                Some(bytes)
            }
        };
        Ok(bytes.map(|bytes| RawRow::json(line, bytes)))
    }

    fn position(&self) -> u64 {
        self.text.position()
    }
}

/// Parses a row that starts on `line`.
pub(super) fn parse(bytes: &[u8], line: u64) -> Result<Value, String> {
    // Files that were joined keep their byte-order marks.
    let text = str::from_utf8(bytes).map_err(|_| NOT_UTF8)?.trim_start_matches('\u{feff}');
    literal::json(text).map_err(|error| describe(&error, text, line))
}

fn describe(error: &serde_json::Error, text: &str, line: u64) -> String {
    let message = error.to_string();
    match message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause) {
        "recursion limit exceeded" => {
            format!("the row is nested more than {MAX_DEPTH} levels deep; flatten it")
        }
        cause => {
            let (above, text) = (error.line().saturating_sub(1), literal::nan_as_null(text));
            let there = text.lines().nth(above).and_then(|line| line.get(error.column().saturating_sub(1)..));
            let found = there.filter(|_| !error.is_eof()).map(|there| format!(" (`{}`)", excerpt(there)));
            format!(
                "not valid JSON: {cause} at line {}, column {}{}; mend the row, or give --skip-invalid",
                line + above as u64,
                error.column(),
                found.unwrap_or_default()
            )
        }
    }
}

/// The bytes of the next value, or of its start once they are more than `limit`.
///
/// Only quotes and brackets are looked at. A parser could not go on after a bad row, nor after Python's `NaN`.
fn read_value(text: &mut Text, limit: usize) -> Result<Vec<u8>> {
    let (mut bytes, mut depth, mut quoted, mut escaped) = (Vec::new(), 0_usize, false, false);
    let (first, line) = (text.skip_space()?, text.line);
    if first.is_some_and(|byte| !b"{[\"".contains(&byte)) {
        text.take_until(&mut bytes, |byte| b",]}".contains(&byte))?;
        return if bytes.is_empty() {
            Err(text.error(line, "not valid JSON: expected a value"))
        } else {
            Ok(bytes)
        };
    }
    while bytes.len() <= limit {
        text.peek()?.ok_or_else(|| text.error(line, CUT_SHORT))?;
        let end = text.head().iter().position(|&byte| {
            match byte {
                _ if std::mem::take(&mut escaped) => {}
                b'\\' => escaped = quoted,
                b'"' => quoted = !quoted,
                b'\n' | b'\r' => return quoted,
                b'{' | b'[' if !quoted => depth += 1,
                b'}' | b']' if !quoted => depth -= 1,
                _ => {}
            }
            depth == 0 && !quoted
        });
        let count = end.map_or(text.head().len(), |end| end + usize::from(!quoted));
        bytes.extend(&text.head()[..count]);
        text.skip(count);
        match end {
            Some(_) if quoted => {
                return Err(text.error(text.line, "not valid JSON: a quote is not closed on this line"));
            }
            Some(_) => break,
            None => {}
        }
    }
    Ok(bytes)
}
