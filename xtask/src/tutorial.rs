//! `cargo xtask tutorial`: the commands of docs/tutorial.md, as a reader would paste them into a shell.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

/// The page's address. A free port takes its place.
const URL: &str = "http://127.0.0.1:8000/v1";
const LEAST_SCORE: f64 = 0.9;
/// The start of a command, and what the page says that it prints.
const PRINTED: [(&str, &str); 4] = [
    ("temper data", "⟦"),
    ("temper generate", "billing"),
    ("curl", r#""content":"repairs""#),
    ("temper export", "model-Q8_0.gguf"),
];

/// It runs for as long as this lives.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

fn blocks(page: &str) -> Vec<&str> {
    page.split("```sh\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.trim())).collect()
}

fn shell(temper: &Path, folder: &Path, script: &str) -> Result<Command> {
    let path = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths(temper.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&path)))?;
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).env("PATH", path).env("no_proxy", "127.0.0.1");
    Ok(command)
}

pub fn run(binary: &Binary) -> Result<()> {
    let (temper, folder) = (binary.build(&[])?, tempfile::tempdir()?);
    let page = fs::read_to_string(workspace::path("docs/tutorial.md"))?;
    let (mut servers, mut url, mut outputs) = (Vec::new(), String::new(), Vec::new());
    for block in blocks(&page) {
        println!("$ {block}");
        if block.starts_with("temper serve") {
            let mut command = shell(&temper, folder.path(), &format!("exec {block} --port 0"))?;
            let mut server = Server(command.stdout(Stdio::piped()).spawn()?);
            BufReader::new(server.0.stdout.as_mut().context("it has a pipe")?).read_line(&mut url)?;
            ensure!(url.starts_with("http://127.0.0.1:"), "the server did not start");
            servers.push(server);
        } else {
            let done = process::run(&mut shell(&temper, folder.path(), &block.replace(URL, url.trim()))?)?;
            println!("{}", done.stdout.trim_end());
            outputs.push((block, done.stdout));
        }
    }

    let mut verdict = Verdict::default();
    for (start, text) in PRINTED {
        let is_printed =
            outputs.iter().any(|(block, output)| block.starts_with(start) && output.contains(text));
        verdict.check(is_printed, format!("`{start}` prints {text}"));
    }
    let report: Value =
        serde_json::from_slice(&fs::read(folder.path().join("runs/tickets/run_metrics.json"))?)?;
    let score = |of: &Value| of["scores"]["exact"].as_f64().context("the run has no score");
    let (before, after) = (score(&report["evaluation"]["base"])?, score(&report["evaluation"])?);
    verdict.check(
        after >= LEAST_SCORE && before < LEAST_SCORE,
        format!("the score goes from {before:.3} to {after:.3}, and must reach {LEAST_SCORE}"),
    );
    verdict.finish()
}
