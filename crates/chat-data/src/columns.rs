//! `--columns`: the column, or the template of columns, that gives each field of a row.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cell::{structured, text};
use crate::field::{Field, same_name};

/// Where each field of a row comes from, parsed from `FIELD=VALUE,...`.
///
/// A value is a column, a path into one (`answers.text.0`), or a template (`{title}\n\n{body}`). Of several
/// templates with `||` between them, the first whose columns all have text is used, or else the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "ColumnsConfig", into = "String")]
pub struct Columns(pub(crate) BTreeMap<Field, Mapping>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected FIELD=COLUMN,... or an object of fields and their columns")]
enum ColumnsConfig {
    Line(String),
    Table(BTreeMap<String, String>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    /// As it was written. A row gets the value of a path or a template as a column of this name.
    pub name: String,
    templates: Vec<Vec<Piece>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(String),
    Column(String),
}

impl Mapping {
    fn parse(value: &str) -> Result<Self, String> {
        static PIECES: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?s)\{\{|\}\}|\{[^{}]+\}|\\[nt\\]|[^{}\\]+|.").expect("the pattern is valid")
        });
        if !value.contains('{') {
            return Ok(Self { name: value.trim().into(), templates: Vec::new() });
        }
        let piece = |piece: &str| {
            Ok(Piece::Text(match piece {
                "{" | "}" => {
                    return Err(format!("{value:?} has a lone brace; write {{COLUMN}}, or double the brace"));
                }
                "{{" | "}}" | r"\\" => piece[1..].into(),
                r"\n" => "\n".into(),
                r"\t" => "\t".into(),
                _ if piece.starts_with('{') => return Ok(Piece::Column(piece[1..piece.len() - 1].into())),
                _ => piece.into(),
            }))
        };
        let template = |template| PIECES.find_iter(template).map(|found| piece(found.as_str())).collect();
        Ok(Self {
            name: value.into(),
            templates: value.split("||").map(template).collect::<Result<_, String>>()?,
        })
    }

    /// The columns, or paths into them, that it reads.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let columns = self.templates.iter().flatten().filter_map(Piece::path);
        columns.chain(self.templates.is_empty().then_some(self.name.as_str()))
    }

    /// Its value in `row`, or else the path that the row lacks.
    pub fn value(&self, row: &Map<String, Value>) -> Result<Value, MissingValue<'_>> {
        let Some(last) = self.templates.last() else {
            return follow(row, &self.name).ok_or(MissingValue::Column(&self.name));
        };
        let cell = |path| -> Result<String, MissingValue<'_>> {
            let as_text = |value: &Value| if value.is_null() { Ok(String::new()) } else { text(value) };
            let text = match follow(row, path).ok_or(MissingValue::Column(path))? {
                Value::Array(items) => {
                    items.iter().map(as_text).collect::<Result<Vec<_>, _>>().map(|lines| lines.join("\n"))
                }
                value => as_text(&value),
            };
            text.map_err(|cause| MissingValue::Text(format!("`{path}` {cause}")))
        };
        let is_filled = |path| cell(path).is_ok_and(|text| !text.trim().is_empty());
        let filled =
            self.templates.iter().find(|pieces| pieces.iter().filter_map(Piece::path).all(is_filled));
        let pieces = filled.unwrap_or(last).iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text.clone()),
            Piece::Column(path) => cell(path),
        });
        pieces.collect::<Result<String, _>>().map(Value::from)
    }
}

/// Why a row has no value for a field.
pub(crate) enum MissingValue<'a> {
    Column(&'a str),
    Text(String),
}

impl Piece {
    fn path(&self) -> Option<&str> {
        if let Self::Column(path) = self { Some(path) } else { None }
    }
}

/// The column `path`, or what its dots lead to inside one.
fn follow(row: &Map<String, Value>, path: &str) -> Option<Value> {
    let column =
        |name: &str| row.iter().find(|(column, _)| same_name(column, name)).map(|column| column.1.clone());
    column(path).or_else(|| {
        let mut steps = path.trim().split('.');
        let first = column(steps.next()?)?;
        steps.try_fold(first, |value, step| match &*structured(&value).ok()? {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?).cloned(),
            other => other.get(step).cloned(),
        })
    })
}

impl Columns {
    /// Whether a field is taken from `column`, in whole or in part.
    pub(crate) fn reads(&self, column: &str) -> bool {
        self.feeds(column, |_| true)
    }

    /// The same, among the mappings whose names are `wanted`.
    pub(crate) fn feeds(&self, column: &str, wanted: impl Fn(&str) -> bool) -> bool {
        let leads_into = |path: &str| path.split_once('.').is_some_and(|(first, _)| same_name(first, column));
        let mappings = self.0.values().filter(|mapping| wanted(&mapping.name));
        mappings.flat_map(Mapping::paths).any(|path| same_name(path, column) || leads_into(path))
    }

    fn new<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Self, String> {
        let mut columns = BTreeMap::new();
        for (field, value) in pairs {
            if value.trim().is_empty() {
                return Err(format!("write FIELD=COLUMN, as in question=title, not {field:?}"));
            }
            if columns.insert(field.parse()?, Mapping::parse(value)?).is_some() {
                return Err(format!("{field:?} is given twice"));
            }
        }
        Ok(Self(columns))
    }
}

impl FromStr for Columns {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let names_field =
            |part: &str| part.split_once('=').is_some_and(|(name, _)| Field::of_column(name).is_some());
        // Only a template has commas of its own.
        let ends = line.match_indices(',').map(|(at, _)| at).filter(|at| names_field(&line[at + 1..]));
        let mut start = 0;
        let parts = ends.chain([line.len()]).flat_map(|end| {
            let part = &line[std::mem::replace(&mut start, end + 1)..end];
            if part.contains('{') { vec![part] } else { part.split(',').collect() }
        });
        Self::new(parts.map(|pair| pair.split_once('=').unwrap_or((pair, ""))))
    }
}

impl TryFrom<ColumnsConfig> for Columns {
    type Error = String;

    fn try_from(spelling: ColumnsConfig) -> Result<Self, String> {
        match spelling {
            ColumnsConfig::Line(line) => line.parse(),
            ColumnsConfig::Table(table) => {
                Self::new(table.iter().map(|(field, value)| (field.as_str(), value.as_str())))
            }
        }
    }
}

impl TryFrom<String> for Columns {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        line.parse()
    }
}

impl From<Columns> for String {
    fn from(columns: Columns) -> Self {
        let pairs: Vec<_> =
            columns.0.iter().map(|(field, mapping)| format!("{field}={}", mapping.name)).collect();
        pairs.join(",")
    }
}
