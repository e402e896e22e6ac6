//! Finds a table's header by the columns that it names, and gives the rows below it those names.

use serde_json::Value;

use super::{Body, RawRow};
use crate::DataOptions;
use crate::field::{Field, same_name};

/// How many lines of title may stand above the header.
pub(super) const MAX_TITLE_LINES: usize = 20;
/// The rank of a line that is surely the header.
pub(super) const CERTAIN: usize = 2;

/// How surely `names` are a header. Two known columns, or one that is a shape by itself, are [`CERTAIN`].
pub(super) fn rank(names: &[impl AsRef<str>], options: &DataOptions) -> usize {
    let columns = options.columns.as_ref();
    let is_known =
        |name: &&str| Field::of_column(name).is_some() || columns.is_some_and(|columns| columns.reads(name));
    let is_text = |name: &str| match columns
        .and_then(|columns| columns.0.get(&Field::Text).or(columns.0.get(&Field::Messages)))
    {
        Some(mapping) => mapping.paths().any(|path| same_name(path, name)),
        None => matches!(Field::of_column(name), Some(Field::Text | Field::Messages | Field::Prompt)),
    };
    let names = || names.iter().map(AsRef::as_ref);
    if names().any(is_text) { CERTAIN } else { names().filter(is_known).count().min(CERTAIN) }
}

#[derive(Default)]
pub(super) struct Header(pub Vec<String>);

impl Header {
    pub fn new(names: Vec<String>) -> Result<Self, String> {
        let mut seen = std::collections::HashSet::new();
        let mut named = names.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        match named.find(|name| !seen.insert(name.to_ascii_lowercase())) {
            Some(name) => Err(format!("two columns are named `{name}`; rename one")),
            None => Ok(Self(names)),
        }
    }

    /// The number of columns up to the last that has a name.
    pub fn width(&self) -> usize {
        self.0.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1)
    }

    /// `remedy` is for a row with more or fewer cells than the header.
    pub fn row(&self, line: u64, cells: Result<Vec<String>, String>, remedy: &str) -> RawRow {
        let (size, width) = (cells.iter().flatten().map(String::len).sum(), self.width());
        let body = cells.and_then(|cells| {
            if cells.len() < width || cells[width..].iter().any(|cell| !cell.trim().is_empty()) {
                let plural = if cells.len() == 1 { "" } else { "s" };
                return Err(format!(
                    "the row has {} cell{plural} and the header {width}; {remedy}",
                    cells.len()
                ));
            }
            // As pandas calls them.
            let name = |(at, name): (usize, &String)| {
                if name.trim().is_empty() { format!("Unnamed: {at}") } else { name.clone() }
            };
            let names = self.0[..width].iter().enumerate().map(name);
            Ok(Body::Cells(names.zip(cells.into_iter().map(Value::from)).collect()))
        });
        RawRow::new(line, size, body)
    }
}
