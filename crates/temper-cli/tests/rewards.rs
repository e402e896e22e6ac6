//! Rewards that other programs work out, tools, RLOO and the sampling options. Some need `python3`.

#[path = "rewards/agents.rs"]
mod agents;
mod common;
#[path = "rewards/functions.rs"]
mod functions;
#[path = "rewards/judge.rs"]
mod judge;
#[path = "rewards/rloo.rs"]
mod rloo;
#[path = "rewards/sampling.rs"]
mod sampling;

use common::Scratch;
use serde_json::Value;

/// One step of two groups of two.
const GRPO: &str = "--method grpo --device cpu --model qwen3 --num-generations 2 --batch-size 4 --max-steps 1 \
                    --max-completion-length 6 --shuffle false --logging-steps 1";

fn write(scratch: &Scratch, name: &str, text: &str) {
    std::fs::write(scratch.path(name), text).unwrap();
}

fn write_rows(scratch: &Scratch, name: &str, rows: &[Value]) {
    write(scratch, name, &rows.iter().map(|row| format!("{row}\n")).collect::<String>());
}
