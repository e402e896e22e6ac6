//! One self-contained HTML page that plots and compares runs. It has no script, and loads nothing.

mod answers;
mod chart;
mod files;
mod html;

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::{Error, Result};
use answers::{completions, samples, wrong_rows};
use chart::chart;
use files::RunFiles;
use html::{cell, escaped, label, table};

const STYLE: &str = include_str!("style.css");
/// Plotted first, in this order. Any other number of the metrics follows by name.
const LEADING: [&str; 6] = ["loss", "eval_loss", "reward", "eval_reward", "grad_norm", "learning_rate"];
/// Counters, which would plot as straight lines.
const UNPLOTTED: [&str; 6] =
    ["step", "epoch", "elapsed_s", "num_tokens", "eval_num_tokens", "eval_num_examples"];

fn overview(runs: &[RunFiles]) -> String {
    let columns = [
        ("step", "steps"),
        ("loss", "last loss"),
        ("eval_loss", "held-out loss"),
        ("num_tokens", "tokens"),
        ("elapsed_s", "seconds"),
    ];
    let headings = ["run", "method", "state"]
        .into_iter()
        .chain(columns.map(|(_, heading)| heading))
        .map(String::from)
        .collect();
    let rows = runs.iter().enumerate().map(|(index, run)| {
        let fixed = [label(index, run), cell(&run.settings["method"]), cell(&run.status["phase"])];
        fixed.into_iter().chain(columns.map(|(name, _)| cell(run.last(name)))).collect()
    });
    table([headings].into_iter().chain(rows))
}

fn keys<'a>(objects: impl Iterator<Item = &'a Value>) -> BTreeSet<&'a str> {
    objects.filter_map(Value::as_object).flat_map(|fields| fields.keys()).map(String::as_str).collect()
}

fn is_score(name: &str) -> bool {
    name.starts_with("eval_scores/") || name == "eval_stopped"
}

/// Each score before the first step, at its best, and at the last evaluation.
fn scores(runs: &[RunFiles]) -> String {
    let row = |(index, run): (usize, &RunFiles), name: &str| {
        let series = run.series(name);
        let at = |[step, score]: [f64; 2]| format!("{score:.3} at step {step}");
        let best = series.iter().rev().max_by(|a, b| a[1].total_cmp(&b[1]))?;
        let before = series.first().filter(|first| first[0] == 0.0).map(|first| format!("{:.3}", first[1]));
        let name = name.strip_prefix("eval_scores/").unwrap_or("answers that stop");
        Some(vec![
            label(index, run),
            escaped(name),
            before.unwrap_or("–".into()),
            at(*best),
            at(*series.last()?),
        ])
    };
    let names: Vec<_> =
        keys(runs.iter().flat_map(|run| &run.metrics)).into_iter().filter(|name| is_score(name)).collect();
    if names.is_empty() {
        return String::new();
    }
    let rows = runs.iter().enumerate().flat_map(|run| names.iter().filter_map(move |name| row(run, name)));
    let headings = ["run", "score", "before training", "best", "last"].map(String::from).to_vec();
    table([headings].into_iter().chain(rows))
}

fn charts(runs: &[RunFiles]) -> String {
    let others = keys(runs.iter().flat_map(|run| &run.metrics))
        .into_iter()
        .filter(|name| !LEADING.contains(name) && !UNPLOTTED.contains(name));
    let (scores, others): (Vec<_>, Vec<_>) = others.partition(|name| is_score(name));
    let figure = |name| {
        let plot = chart(&runs.iter().map(|run| run.series(name)).collect::<Vec<_>>())?;
        Some(format!("<figure><figcaption>{}</figcaption>{plot}</figure>\n", escaped(name)))
    };
    scores.into_iter().chain(LEADING).chain(others).filter_map(figure).collect()
}

fn settings(runs: &[RunFiles], only_differing: bool) -> String {
    let headings = [String::new()]
        .into_iter()
        .chain(runs.iter().enumerate().map(|(index, run)| label(index, run)))
        .collect();
    let is_shown = |name: &&str| {
        let differs = runs.iter().any(|run| run.settings[name] != runs[0].settings[name]);
        !["resolved", "format_version", "output_dir"].contains(name) && (differs || !only_differing)
    };
    // Where a default was left to the run, this is what it chose.
    let value = |run: &RunFiles, name: &str| {
        cell(
            Some(&run.settings["resolved"][name])
                .filter(|chosen| !chosen.is_null())
                .unwrap_or(&run.settings[name]),
        )
    };
    let names = keys(runs.iter().map(|run| &run.settings)).into_iter().filter(is_shown);
    table(
        [headings].into_iter().chain(names.map(|name| {
            [escaped(name)].into_iter().chain(runs.iter().map(|run| value(run, name))).collect()
        })),
    )
}

/// Writes a page to `page` about the runs in the output folders `runs`, finished or not.
pub fn write_report(runs: &[impl AsRef<Path>], page: impl AsRef<Path>) -> Result<()> {
    if !page.as_ref().extension().is_some_and(|ending| ending == "html" || ending == "htm") {
        return Err(Error::option(
            "output",
            "its name must end in .html, so that the page replaces nothing else",
        ));
    }
    let runs = runs.iter().map(|folder| RunFiles::read(folder.as_ref())).collect::<Result<Vec<_>>>()?;
    let section = |heading: &str, body: String| {
        if body.is_empty() { body } else { format!("<h2>{heading}</h2>\n{body}") }
    };
    let html = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>temper report</title>\n<style>\n{STYLE}</style>\n<h1>temper report</h1>\n{}{}{}\
         <h2>Metrics by step</h2>\n<div class=\"charts\">\n{}</div>\n{}{}{}\
         <details><summary>All settings</summary>\n{}</details>\n</html>\n",
        overview(&runs),
        section("Scores on held-out rows", scores(&runs)),
        section("Settings that differ", if runs.len() > 1 { settings(&runs, true) } else { String::new() }),
        charts(&runs),
        section("Sample answers", samples(&runs)),
        section("Wrong answers on held-out rows", wrong_rows(&runs)),
        section("Completions by step", completions(&runs)),
        settings(&runs, false),
    );
    Ok(tensor_file::write_atomically(page.as_ref(), html.as_bytes())?)
}
