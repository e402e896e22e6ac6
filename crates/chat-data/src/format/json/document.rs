//! A file that is one JSON object: a wrapper around the rows, one of pandas' layouts, or a single row.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::describe;
use crate::cell::holds_turns;
use crate::field::Field;
use crate::format::text::Text;
use crate::format::{Listed, MAX_ROW_BYTES, NOT_UTF8, RawRow, Reader};
use crate::{DataError, Result, literal};

/// Values stay text until their row is parsed, so that numbers keep their spelling.
type Entries<'a> = Vec<(String, &'a RawValue)>;

pub(super) fn open(bytes: Vec<u8>, line: u64, file: &Text) -> Result<Box<dyn Reader>> {
    let text = String::from_utf8(bytes).map_err(|_| file.error(line, NOT_UTF8))?;
    let text = match literal::nan_as_null(&text) {
        Cow::Owned(mended) => mended,
        Cow::Borrowed(_) => text,
    };
    let rows = match entries(&text) {
        Ok(entries) => {
            let mut document = Document { text: &text, line, counted: 0 };
            document.rows(&entries).map_err(|cause| DataError::file(&file.path, cause))?
        }
        Err(error) if text.len() > MAX_ROW_BYTES => {
            return Err(file.error(line, describe(&error, &text, line)));
        }
        Err(_) => None,
    };
    let rows = rows.unwrap_or_else(|| vec![RawRow::json(line, text.into())]);
    Ok(Box::new(Listed { rows: rows.into_iter(), file_bytes: file.position() }))
}

/// An object's entries, in the order of the file.
fn entries(object: &str) -> serde_json::Result<Entries<'_>> {
    let mut entries: Entries = serde_json::from_str::<BTreeMap<_, _>>(object)?.into_iter().collect();
    entries.sort_by_key(|entry| entry.1.get().as_ptr());
    Ok(entries)
}

fn items(array: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(array.get()).ok()
}

fn is_turn(value: &RawValue) -> bool {
    serde_json::from_str(value.get()).is_ok_and(|value: Value| !value.is_array() && holds_turns(&value))
}

struct Document<'a> {
    text: &'a str,
    /// The line of the byte `counted`.
    line: u64,
    counted: usize,
}

impl Document<'_> {
    /// The rows that the object holds; none if it is a row itself.
    fn rows(&mut self, top: &Entries) -> Result<Option<Vec<RawRow>>, String> {
        let get = |name: &str| top.iter().find(|entry| entry.0 == name).map(|entry| entry.1);
        if let Some(Ok(names)) = get("columns").map(|names| serde_json::from_str::<Vec<String>>(names.get()))
            && let Some(Some(rows)) = get("data")
                .and_then(items)
                .map(|rows| rows.into_iter().map(items).collect::<Option<Vec<_>>>())
        {
            let is_ragged = rows.iter().any(|cells| cells.len() != names.len());
            let rows = rows.into_iter().map(|cells| self.row(names.iter().zip(cells)));
            return if is_ragged {
                Err("the rows of `data` must each have a cell for each of `columns`".into())
            } else {
                Ok(Some(rows.collect()))
            };
        }
        if let Some(columns) = as_columns(top) {
            let row = |index: usize| self.row(columns.iter().map(|(name, cells)| (*name, cells[index])));
            return Ok(Some((0..columns[0].1.len()).map(row).collect()));
        }

        let mut lists = Vec::new();
        for (name, value) in top {
            let field = Field::of_column(name);
            let holds_rows = |rows: &Vec<&RawValue>| {
                field != Some(Field::Tools)
                    && field != Some(Field::Choices)
                    && rows.first().is_some_and(|first| first.get().starts_with('{') && !is_turn(first))
            };
            match items(value).filter(holds_rows) {
                Some(rows) => lists.push((name, rows)),
                None if field.is_some_and(Field::gives_shape) => return Ok(None),
                None => {}
            }
        }
        if lists.len() > 1 {
            let names: Vec<_> = lists.iter().map(|(name, _)| format!("`{name}`")).collect();
            return Err(format!(
                "several lists could be the rows: {}; save each as a file of its own",
                names.join(", ")
            ));
        }
        let by_key = top.len() > 1 && top.iter().all(|entry| entry.1.get().starts_with('{'));
        let rows = lists
            .pop()
            .map(|list| list.1)
            .or_else(|| by_key.then(|| top.iter().map(|entry| entry.1).collect()));
        Ok(rows
            .map(|rows| rows.iter().map(|row| RawRow::json(self.line_of(row), row.get().into())).collect()))
    }

    /// A row of `cells`, on the line of the first.
    fn row<'a>(&mut self, cells: impl Iterator<Item = (&'a String, &'a RawValue)>) -> RawRow {
        let mut cells = cells.peekable();
        let line = cells.peek().map(|first| first.1).map_or(self.line, |first| self.line_of(first));
        let cells: Vec<_> = cells.map(|(name, cell)| format!("{}:{}", json!(name), cell.get())).collect();
        RawRow::json(line, format!("{{{}}}", cells.join(",")).into())
    }

    /// The line on which `value` starts. Each must come after the last that was asked about.
    fn line_of(&mut self, value: &RawValue) -> u64 {
        let at = value.get().as_ptr().addr() - self.text.as_ptr().addr();
        let passed = &self.text[std::mem::replace(&mut self.counted, at)..at];
        self.line += (passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count()) as u64;
        self.line
    }
}

/// Each entry's cells, if all are columns of one table: lists of one length, or objects with one index.
fn as_columns<'a>(top: &'a Entries<'a>) -> Option<Vec<(&'a String, Vec<&'a RawValue>)>> {
    let names_field = top.iter().any(|entry| Field::of_column(&entry.0).is_some());
    let (mut columns, mut first_index) = (Vec::new(), None);
    for (name, value) in top {
        let (index, cells): (Vec<_>, Vec<_>) = match items(value) {
            Some(cells) => cells.into_iter().map(|cell| (None, cell)).unzip(),
            None => entries(value.get()).ok()?.into_iter().map(|(key, cell)| (Some(key), cell)).unzip(),
        };
        let first = *cells.first()?;
        let is_column = match &index[0] {
            // A row's own lists hold turns or tokens, and a wrapper's hold rows.
            None => {
                !first.get().starts_with('{')
                    && !is_turn(first)
                    && (first.get().starts_with('[') || Field::of_column(name) != Some(Field::InputIds))
            }
            Some(key) => key.parse::<i64>().is_ok() || names_field && !is_turn(value),
        };
        if !is_column || *first_index.get_or_insert_with(|| index.clone()) != index {
            return None;
        }
        columns.push((name, cells));
    }
    Some(columns).filter(|columns| !columns.is_empty())
}
