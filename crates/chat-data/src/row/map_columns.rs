//! What the options do to a row's columns before its shape is looked for.

use serde_json::{Map, Value};

use super::Diagnostics;
use super::fields::Fields;
use crate::DataOptions;
use crate::columns::MissingValue;
use crate::field::{Field, is_among, same_name};

/// Removes the ignored columns, and adds those that `--columns` makes of others.
pub(crate) fn map_columns(
    row: &mut Map<String, Value>,
    options: &DataOptions,
    diagnostics: &mut Diagnostics,
) -> Result<(), String> {
    // OpenAI's preference format keeps the chat and its tools inside `input`.
    if row.get("input").is_some_and(|input| input.get("messages").is_some())
        && !row.contains_key("messages")
        && !options.columns.as_ref().is_some_and(|columns| columns.reads("input"))
        && let Some(Value::Object(input)) = row.shift_remove("input")
    {
        row.extend(input);
    }

    let mut made = Vec::new();
    for (field, mapping) in options.columns.iter().flat_map(|columns| &columns.0) {
        if !row.keys().any(|column| same_name(column, &mapping.name)) {
            match mapping.value(row) {
                Ok(value) => made.push((mapping.name.clone(), value)),
                Err(MissingValue::Column(_)) if Field::OPTIONAL.contains(field) => continue,
                Err(MissingValue::Column(path)) => {
                    let columns = Fields { row, overrides: None }.list_columns();
                    return Err(format!("--columns names `{path}`, but the columns are {columns}"));
                }
                Err(MissingValue::Text(cause)) => return Err(cause),
            }
        }
        diagnostics.fields |= 1 << *field as u32;
    }
    row.extend(made);

    if !options.ignore_columns.is_empty() {
        row.retain(|name, _| {
            let is_ignored = is_among(name, &options.ignore_columns);
            diagnostics.unread.extend(is_ignored.then(|| name.clone()));
            !is_ignored
        });
    }
    Ok(())
}
