//! The parts of a page that show what a model wrote.

use serde_json::Value;

use super::files::RunFiles;
use super::html::{cell, escaped, label, table};
use crate::turns::turns;

/// The most that a page shows of one run's wrong rows, and of one step's prompts.
const MOST_WRONG_ROWS: usize = 100;
const MOST_PROMPTS: usize = 4;

fn text(value: &Value) -> String {
    format!("<pre>{}</pre>", cell(value))
}

fn prompt(line: &Value) -> String {
    let marked = line["prompt_with_markers"].as_str().or(line["prompt"].as_str()).unwrap_or_default();
    let turn = |(speaker, said): (Option<&str>, String)| {
        format!("<dt>{}</dt><dd><pre>{}</pre></dd>", speaker.unwrap_or_default(), escaped(&said))
    };
    format!("<dl class=\"prompt\">{}</dl>\n", turns(marked).into_iter().map(turn).collect::<String>())
}

fn with_headings(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    table([headings.iter().map(|heading| heading.to_string()).collect()].into_iter().chain(rows))
}

/// `name value` for each of an object's numbers.
fn each(numbers: &Value) -> String {
    let pairs = numbers.as_object().into_iter().flatten();
    pairs
        .map(|(name, value)| format!("{}&nbsp;{}", escaped(name), cell(value)))
        .collect::<Vec<_>>()
        .join("<br>")
}

/// What a model wrote, and a note if its length cut it off.
fn answer(line: &Value, key: &str) -> String {
    text(&line[key]) + if line["finish"] == "length" { "<small>cut off</small>" } else { "" }
}

pub(super) fn samples(runs: &[RunFiles]) -> String {
    let mut firsts: Vec<&Value> = Vec::new();
    for sample in runs.iter().flat_map(|run| &run.samples) {
        if firsts.iter().all(|first| first["prompt"] != sample["prompt"]) {
            firsts.push(sample);
        }
    }
    let section = |first: &Value| {
        let answers = runs.iter().enumerate().flat_map(|(index, run)| {
            let own = run.samples.iter().filter(|sample| sample["prompt"] == first["prompt"]);
            own.map(move |sample| vec![label(index, run), cell(&sample["step"]), text(&sample["answer"])])
        });
        prompt(first) + &with_headings(&["run", "step", "answer"], answers)
    };
    firsts.into_iter().map(section).collect()
}

/// Each run's wrong rows at its last scored evaluation, with the answers from before training.
pub(super) fn wrong_rows(runs: &[RunFiles]) -> String {
    let section = |(index, run): (usize, &RunFiles)| {
        let last = run.metrics.iter().rfind(|line| line["eval_stopped"].is_number())?["step"].as_u64()?;
        let at = |step: u64| run.wrong_rows.iter().filter(move |row| row["step"] == step);
        let began_scored =
            run.metrics.iter().any(|line| line["step"] == 0 && line["eval_stopped"].is_number());
        let row = |own: &Value| {
            let before = at(0).find(|other| other["row"] == own["row"] && other["prompt"] == own["prompt"]);
            let before =
                before.map_or(if began_scored { "right" } else { "–" }.into(), |row| answer(row, "answer"));
            let place =
                own["row"].as_str().and_then(|place| place.rsplit(['/', '\\']).next()).unwrap_or_default();
            vec![
                escaped(place),
                prompt(own),
                text(&own["expected"]),
                answer(own, "answer"),
                before,
                each(&own["scores"]),
            ]
        };
        let (count, name) = (at(last).count(), label(index, run));
        if count == 0 {
            return Some(format!("<p>{name}: none at step {last}</p>\n"));
        }
        let shown = if count > MOST_WRONG_ROWS {
            format!(", of which these are the first {MOST_WRONG_ROWS}")
        } else {
            String::new()
        };
        let headings = ["row", "prompt", "expected", "answer", "before training", "scores"];
        let rows = with_headings(&headings, at(last).take(MOST_WRONG_ROWS).map(row));
        Some(format!(
            "<details class=\"part\"><summary>{name}: {count} at step {last}{shown}</summary>\n{rows}</details>\n"
        ))
    };
    runs.iter().enumerate().filter_map(section).collect()
}

pub(super) fn completions(runs: &[RunFiles]) -> String {
    let group = |lines: &[Value]| {
        let row = |line: &Value| {
            vec![
                cell(&line["reward"]),
                cell(&line["advantage"]),
                each(&line["rewards"]),
                answer(line, "completion"),
            ]
        };
        prompt(&lines[0])
            + &with_headings(&["reward", "advantage", "rewards", "completion"], lines.iter().map(row))
    };
    let mut html = String::new();
    for (index, run) in runs.iter().enumerate() {
        for lines in run.completions.chunk_by(|a, b| a["step"] == b["step"]) {
            let groups: Vec<_> = lines.chunk_by(|a, b| a["prompt"] == b["prompt"]).collect();
            let rewards: Vec<f64> = lines.iter().filter_map(|line| line["reward"].as_f64()).collect();
            let mean = Value::from(rewards.iter().sum::<f64>() / rewards.len() as f64);
            html += &format!(
                "<details class=\"part\"><summary>{}, step {}: mean reward {}; {} of {} prompts</summary>\n{}</details>\n",
                label(index, run),
                cell(&lines[0]["step"]),
                cell(&mean),
                groups.len().min(MOST_PROMPTS),
                groups.len(),
                groups.into_iter().take(MOST_PROMPTS).map(group).collect::<String>()
            );
        }
    }
    html
}
