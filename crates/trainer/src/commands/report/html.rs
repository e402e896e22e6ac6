//! The pieces that a page is made of.

use serde_json::Value;

use super::files::RunFiles;

/// Told apart with any common colour vision (Okabe and Ito's set). Later runs repeat them, dashed.
pub(super) const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

pub(super) fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Four significant digits.
pub(super) fn number(value: f64) -> String {
    match value.abs() {
        size if size.fract() == 0.0 && size < 1e7 => format!("{value}"),
        size if !(1e-3..1e7).contains(&size) => format!("{value:.3e}").replace(".000e", "e"),
        size => format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize),
    }
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "–".into(),
        Value::String(text) => escaped(text),
        other => other.as_f64().map_or_else(|| escaped(&other.to_string()), number),
    }
}

pub(super) fn label(index: usize, run: &RunFiles) -> String {
    format!("<i style=\"background:{}\"></i>{}", COLOURS[index % COLOURS.len()], escaped(&run.name))
}

/// The cells are HTML already. The first row, and the first cell of each, are headings.
pub(super) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let row = |(row, cells): (usize, Vec<String>)| {
        let cell =
            |(column, text)| format!("<{0}>{text}</{0}>", if row == 0 || column == 0 { "th" } else { "td" });
        format!("<tr>{}</tr>\n", cells.into_iter().enumerate().map(cell).collect::<String>())
    };
    format!(
        "<div class=\"wide\"><table>\n{}</table></div>\n",
        rows.into_iter().enumerate().map(row).collect::<String>()
    )
}
