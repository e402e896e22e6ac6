//! CSV and TSV.
//!
//! The `csv` crate is not used: it reads an unclosed quote as one cell that swallows the rows after it, without
//! an error and without a bound, and those rows would be lost uncounted.

use serde_json::Value;

use super::text::Text;
use super::{Body, MAX_ROW_BYTES, NOT_UTF8, RawRow, Reader, extension};
use crate::row::{Field, same_name};
use crate::{Columns, Result};

/// How many lines of title may stand above the header.
const MAX_TITLE_LINES: usize = 20;

/// A record's cells, or why they cannot be read.
type Cells = Result<Vec<String>, String>;

pub(super) struct Rows {
    text: Text,
    delimiter: u8,
    header: Vec<String>,
    /// Whether the header's line ends with a return, as a line break in a cell then does too.
    returns: bool,
    /// Whether the header has a space after each delimiter, which is then no part of a cell.
    spaced: bool,
}

impl Rows {
    pub fn new(text: Text, columns: Option<&Columns>) -> Result<Self> {
        let (delimiter, title_lines) = find_header(&text, columns);
        let mut rows = Self { text, delimiter, header: Vec::new(), returns: false, spaced: false };
        for _ in 0..title_lines {
            rows.text.skip_space()?;
            rows.text.take_until(&mut Vec::new(), |_| false)?;
        }
        let Some((line, cells)) = rows.record()? else { return Ok(rows) };
        rows.header = cells.map_err(|cause| rows.text.error(line, cause))?;
        rows.returns = rows.text.peek()? == Some(b'\r');
        rows.spaced = rows.header.len() > 1 && rows.header[1..].iter().all(|name| name.starts_with(' '));
        for (index, name) in rows.header.iter().enumerate().filter(|(_, name)| !name.trim().is_empty()) {
            if rows.header[..index].iter().any(|earlier| same_name(earlier, name)) {
                return Err(rows.text.error(line, format!("two columns are named `{name}`; rename one")));
            }
        }
        Ok(rows)
    }

    /// The next record that has any text, and its line.
    fn record(&mut self) -> Result<Option<(u64, Cells)>> {
        loop {
            while self.text.eat(b'\r')? || self.text.eat(b'\n')? {}
            if self.text.peek()?.is_none() {
                return Ok(None);
            }
            let (line, mut cells, mut size) = (self.text.line, Vec::new(), 0);
            while cells.is_empty() || self.text.eat(self.delimiter)? {
                if self.spaced && !cells.is_empty() {
                    self.text.eat(b' ')?;
                }
                let cell = self.cell()?;
                size += cell.len() + size_of::<String>();
                if size > MAX_ROW_BYTES {
                    let cause = format!(
                        "the row is larger than {} MiB; split it, or close its quote",
                        MAX_ROW_BYTES >> 20
                    );
                    return Err(self.text.error(line, cause));
                }
                cells.push(cell);
            }
            if cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
                let text = |cell| String::from_utf8(cell).map_err(|_| NOT_UTF8.to_owned());
                return Ok(Some((line, cells.into_iter().map(text).collect())));
            }
        }
    }

    fn cell(&mut self) -> Result<Vec<u8>> {
        let (text, delimiter) = (&mut self.text, self.delimiter);
        let (line, mut cell) = (text.line, Vec::new());
        // People type a space between a comma and a quote.
        while text.eat(b' ')? && cell.len() <= MAX_ROW_BYTES {
            cell.push(b' ');
        }
        if delimiter == b'\t' && !cell.is_empty() || !text.eat(b'"')? {
            text.take_until(&mut cell, |byte| byte == delimiter)?;
            return Ok(cell);
        }
        cell.clear();
        while cell.len() <= MAX_ROW_BYTES {
            text.take_until(&mut cell, |byte| byte == b'"')?;
            match text.next()? {
                Some(b'"') if text.eat(b'"')? => cell.push(b'"'),
                Some(b'"') => break,
                Some(b'\r') if self.returns => cell.extend((text.peek()? != Some(b'\n')).then_some(b'\n')),
                Some(line_end) => cell.push(line_end),
                None => {
                    return Err(
                        text.error(line, "a quote opens here and is never closed; close it, or double it")
                    );
                }
            }
        }
        let mut rest = Vec::new();
        text.take_until(&mut rest, |byte| byte == delimiter)?;
        if rest.trim_ascii().is_empty() || cell.len() > MAX_ROW_BYTES {
            Ok(cell)
        } else if delimiter == b'\t' && text.line == line && !cell.contains(&b'"') && !cell.contains(&b'\t') {
            // Many TSV writers never quote, and this is text that merely starts with a quotation.
            Ok([b"\"", &cell[..], b"\"", &rest].concat())
        } else {
            Err(text.error(
                line,
                "a quoted cell has a lone quote in it, or is not closed; write a quote in a cell as \"\"",
            ))
        }
    }
}

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        // Files that were joined repeat their header.
        let (line, cells) = loop {
            match self.record()? {
                Some((_, Ok(cells))) if cells.len() > 1 && cells == self.header => {}
                Some(record) => break record,
                None => return Ok(None),
            }
        };
        let size = cells.iter().flatten().map(String::len).sum();
        let named = self.header.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        let body = cells.and_then(|cells| {
            if cells.len() < named || cells[named..].iter().any(|cell| !cell.trim().is_empty()) {
                let (delimiter, plural) = (char::from(self.delimiter), if cells.len() == 1 { "" } else { "s" });
                return Err(format!(
                    "the row has {} cell{plural} and the header {named}; put quotes around a cell with {delimiter:?} or a \
                     line break in it",
                    cells.len()
                ));
            }
            Ok(Body::Cells(self.header[..named].iter().cloned().zip(cells.into_iter().map(Value::from)).collect()))
        });
        Ok(Some(RawRow::new(line, size, body)))
    }

    fn position(&self) -> u64 {
        self.text.position()
    }
}

/// The delimiter, and the number of lines with text above the header.
///
/// The header is the first line that names the most known columns. If none names any, it is the first line,
/// so that the error about the shape lists its columns.
fn find_header(text: &Text, columns: Option<&Columns>) -> (u8, usize) {
    let is_known = |name: &str| {
        let mut given = columns.iter().flat_map(|columns| columns.0.values());
        Field::of_column(name).is_some() || given.any(|column| same_name(column, name))
    };
    let is_text = |name: &str| match columns
        .and_then(|columns| columns.0.get(&Field::Text).or(columns.0.get(&Field::Messages)))
    {
        Some(column) => same_name(column, name),
        None => matches!(Field::of_column(name), Some(Field::Text | Field::Messages | Field::Prompt)),
    };
    let delimiters = if extension(&text.path) == "tsv" { b"\t,;|" } else { b",;\t|" };
    let head = String::from_utf8_lossy(text.head());
    let lines =
        head.split(['\r', '\n']).filter(|line| !line.trim_ascii().is_empty()).take(MAX_TITLE_LINES + 1);

    let mut best = ((0, 0), delimiters[0], 0);
    for (above, line) in lines.enumerate() {
        for &delimiter in delimiters {
            let names: Vec<_> =
                line.split(char::from(delimiter)).map(|name| name.trim().trim_matches('"')).collect();
            let known = names.iter().filter(|name| is_known(name)).count();
            // Two known columns, or one that is a shape by itself, end the search: later lines are data.
            let rank = if names.iter().any(|name| is_text(name)) { 2 } else { known.min(2) };
            let score =
                (rank, if above == 0 || rank > best.0.0 || best.2 == above { names.len() } else { 0 });
            if score > best.0 {
                best = (score, delimiter, above);
            }
        }
    }
    (best.1, best.2)
}
