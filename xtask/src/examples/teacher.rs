//! A scripted teacher on loopback. It knows only sums, and each reply follows from its request alone.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use test_support::http::{self, Response};

/// What gives a flawed answer away to the judge.
const DOUBT: &str = "I would guess";

/// Serves until the process ends, and returns its base URL.
pub fn start() -> Result<String> {
    let address = http::serve(|request| {
        complete(&request.body).unwrap_or_else(|error| Response::new(400, "", format!("{error:#}")))
    })?;
    Ok(format!("http://{address}/v1"))
}

fn complete(request: &[u8]) -> Result<Response> {
    let message = json!({ "content": reply(&serde_json::from_slice(request)?)?.to_string() });
    let body = json!({ "choices": [{ "message": message, "finish_reason": "stop" }] });
    Ok(Response::new(200, "", body.to_string()))
}

fn reply(request: &Value) -> Result<Value> {
    let turns = request["messages"].as_array().context("a request has no messages")?;
    let prompt = turns.last().and_then(|turn| turn["content"].as_str()).context("a request has no prompt")?;
    let seed = request["seed"].as_u64().context("a request has no seed")?;
    let wants =
        |field: &str| request["response_format"]["json_schema"]["schema"]["properties"][field].is_object();
    if wants("topics") {
        let topics: Vec<_> = (0..8).map(|index| format!("sums {} {index}", seed % 9973)).collect();
        return Ok(json!({ "topics": topics }));
    } else if wants("instruction") {
        return Ok(json!({ "instruction": format!("Add {} to {}.", seed % 997, seed % 991) }));
    } else if wants("score") {
        return Ok(
            json!({ "reason": "I did the sum.", "score": if prompt.contains(DOUBT) { 1 } else { 4 } }),
        );
    }
    let terms = prompt.split_once("Add ").context("a request has no sum")?.1;
    let sum: u64 = terms.split([' ', '.']).filter_map(|word| word.parse::<u64>().ok()).take(2).sum();
    // A request that shows a response asks for a worse one.
    let (reasoning, answer) =
        if prompt.contains("<response>") { (DOUBT, sum + 1) } else { ("They add up to", sum) };
    Ok(json!({ "reasoning": format!("{reasoning} {answer}."), "answer": answer.to_string() }))
}
