//! Finds the column that holds each field of a row.

use serde_json::{Map, Value};

use crate::Columns;
use crate::error::excerpt;
use crate::field::{Field, same_name};

/// A row's columns, by the field that each holds.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub row: &'a Map<String, Value>,
    pub overrides: Option<&'a Columns>,
}

impl<'a> Fields<'a> {
    /// The name and value of the column that holds `field`. A null counts as no column.
    pub fn column(&self, field: Field) -> Option<(&'a str, &'a Value)> {
        let named = |name: &str| self.named(name);
        let Some(columns @ Columns(overrides)) = self.overrides else {
            return field.names().iter().find_map(|name| named(name));
        };
        if let Some(mapping) = overrides.get(&field) {
            return named(&mapping.name);
        }
        // Naming a leading field chooses the shape, and a column holds one field only.
        if Field::LEADING.contains(&field) && overrides.keys().any(|field| Field::LEADING.contains(field)) {
            return None;
        }
        let free = |name: &&&str| !columns.reads(name);
        field.names().iter().filter(free).find_map(|name| named(name))
    }

    pub fn named(&self, name: &str) -> Option<(&'a str, &'a Value)> {
        let mut columns = self.row.iter().map(|(column, value)| (column.as_str(), value));
        columns.find(|(column, value)| same_name(column, name) && !value.is_null())
    }

    /// Whether `--columns` names the field.
    pub fn is_chosen(&self, field: Field) -> bool {
        self.overrides.is_some_and(|columns| columns.0.contains_key(&field))
    }

    pub fn get(&self, field: Field) -> Option<&'a Value> {
        self.column(field).map(|column| column.1)
    }

    pub fn list_columns(&self) -> String {
        let show = |(name, value): (&String, &Value)| {
            format!("`{}`{}", excerpt(name), if value.is_null() { " (null)" } else { "" })
        };
        let mut names: Vec<_> = self.row.iter().take(30).map(show).collect();
        names.extend((self.row.len() > 30).then(|| "…".into()));
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}
