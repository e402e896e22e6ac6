//! GRPO with tools, from an adapter that has learnt to call one.

use std::sync::LazyLock;

use serde_json::{Map, Value, json};
use trainer::chat_data::{SpecialTokens, ToolCall};
use trainer::{Batch, Environment, Loss, Method, Objective, Run, Sequence, ToolError, TrainConfig, Trainer};

use crate::common::{Scratch, assert_near};
use crate::{write, write_rows};

const TEMPLATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tools/chatml_tools.jinja");
const DOCSTRING: &str = "\"\"\"Adds.\n\n    Args:\n        n: A number.\n    \"\"\"";

fn schema() -> Value {
    let parameters = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    json!({"name": "add", "description": "Adds.", "parameters": parameters})
}

/// Its `sft/adapter` calls `add` with 1, and then writes a letter.
static CALLER: LazyLock<Scratch> = LazyLock::new(|| {
    let scratch = Scratch::new();
    let call =
        json!({"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"n": 1}}}]});
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let chat = |(question, letter)| {
        let turns = [turn("user", question), call.clone(), turn("tool", "2"), turn("assistant", letter)];
        json!({"messages": turns, "tools": [{"type": "function", "function": schema()}]})
    };
    write_rows(&scratch, "chats.jsonl", &[("Go", "a"), ("Go", "b"), ("Go!", "a"), ("Go!", "b")].map(chat));
    scratch.succeed(&format!(
        "train --device cpu --model qwen3 --quantization none --dtype f32 --chat-template {TEMPLATE} --dataset @chats.jsonl \
         --batch-size 4 --max-steps 150 --lr 1e-2 --lora-r 16 --output-dir @sft"
    ));
    scratch
});

fn with_source(source: &str) -> Scratch {
    let scratch = Scratch::new();
    write_rows(&scratch, "rows.jsonl", &[json!({"question": "Go", "answer": "a"})]);
    write(&scratch, "t.py", source);
    scratch
}

fn train(more: &str) -> String {
    format!(
        "train --method grpo --device cpu --dtype f32 --adapter {} --dataset @rows.jsonl --output-dir @out --num-generations 8 \
         --batch-size 8 --max-steps 1 --max-completion-length 160 --temperature 0.25 {more}",
        CALLER.path("sft/adapter").display()
    )
}

/// Weighs each sequence's log-probabilities.
struct Weighted(Vec<f32>);

impl Objective for Weighted {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let gradient = log_probs.iter().zip(&self.0).flat_map(|(own, weight)| vec![*weight; own.len()]);
        Loss::new(0.0, 1.0, gradient.collect())
    }
}

#[test]
fn a_tools_output_is_in_the_context_and_out_of_the_loss() {
    let scratch = with_source(&format!("def add(n: int) -> int:\n    {DOCSTRING}\n    return n + 1"));
    scratch.succeed(&train("--tools @t.py --reward exact"));
    let mut options = trainer::ModelOptions::default();
    (options.adapter, options.dtype) = (Some(CALLER.path("sft/adapter")), Some(trainer::Precision::F32));
    let mut trainer = Trainer::load(&options, |_| {}).unwrap();
    trainer.set_temperature(0.25).unwrap();

    let prompt = "<|im_start|>system\nTools:\nadd(n): Adds.<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n";
    let (lines, mut sequences) = (scratch.lines("out/completions.jsonl"), Vec::new());
    for line in &lines {
        let tokens: Vec<u32> = serde_json::from_value(line["completion_ids"].clone()).unwrap();
        let [[start, end]]: [[usize; 2]; 1] = serde_json::from_value(line["tool_spans"].clone()).unwrap();
        let results = trainer.tokenizer().decode(&tokens[start..end], SpecialTokens::Keep).unwrap();
        assert_eq!(
            (&*results, &line["prompt"]),
            ("\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n", &json!(prompt))
        );
        let call = json!({"type": "function", "function": {"name": "add", "arguments": {"n": 1}}});
        let turns = json!([
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "add", "content": "2"},
            {"role": "assistant", "content": line["completion"]},
        ]);
        assert_eq!(line["turns"], turns);
        // Each turn as a sequence of its own, which needs no mask.
        let prompt = trainer.tokenizer().encode(prompt).unwrap();
        sequences.push(Sequence::new([&prompt, &tokens[..start]].concat(), prompt.len()));
        sequences.push(Sequence::new([&prompt, &tokens[..]].concat(), prompt.len() + end));
    }
    let batch = Batch::from_iter(sequences);
    let weight =
        |line: &Value| [-line["advantage"].as_f64().unwrap() as f32 / batch.supervised_tokens() as f32; 2];
    trainer.forward_backward(&batch, &Weighted(lines.iter().flat_map(weight).collect())).unwrap();
    let (expected, metrics) =
        (trainer.optim_step(0.0).unwrap().grad_norm, &scratch.lines("out/metrics.jsonl")[0]);
    assert!(expected > 0.0 && metrics["tools/call_frequency"] == 1.0);
    assert_near(&metrics["grad_norm"], &expected.into(), 1e-4);
    assert_near(&metrics["completions/mean_length"], &(batch.supervised_tokens() as f64 / 8.0).into(), 0.0);
}

#[test]
fn faults_and_limits_reach_the_model_as_text() {
    let late = "{'error': 'The tool took more than 0.05 seconds.'}";
    for (definition, body, more, output, failures) in [
        ("def add", "raise KeyError(n)", "", "{'error': '1'}", 1.0),
        ("def sub", "pass", "", "{'error': 'Tool add not found.'}", 1.0),
        ("def add", "while True: pass", "--tool-timeout 0.05", late, 1.0),
        ("async def add", "import asyncio; await asyncio.sleep(9)", "--tool-timeout 0.05", late, 1.0),
        ("async def add", "return 'é' * 9", "--max-tool-output 2", "éé [cut off]", 0.0),
    ] {
        let scratch = with_source(&format!("{definition}(n: int):\n    {DOCSTRING}\n    {body}"));
        scratch
            .succeed(&train(&format!("--tools @t.py --reward exact --max-tool-calling-iterations 1 {more}")));
        let lines = scratch.lines("out/completions.jsonl");
        assert!(lines.iter().any(|line| line["turns"][1]["content"] == output), "{body}\n{}", lines[0]);
        assert_eq!(scratch.lines("out/metrics.jsonl")[0]["tools/failure_frequency"], failures);
    }
    for (more, overlong) in [("--max-tool-calling-iterations 0", 0.0), ("", 1.0)] {
        let scratch = with_source(&format!("def add(n: int):\n    {DOCSTRING}\n    return 'long ' * 200"));
        scratch.succeed(&train(&format!("--tools @t.py --reward exact {more}")));
        assert!(
            scratch
                .lines("out/completions.jsonl")
                .iter()
                .all(|line| line["turns"][1].is_null() && line["completion"] == "")
        );
        assert_eq!(scratch.lines("out/metrics.jsonl")[0]["tools/overlong_frequency"], overlong);
    }
}

#[test]
fn each_completion_has_its_own_environment_and_a_resumed_run_is_the_same() {
    let source = format!(
        "import os, random\nclass Sum:\n  def reset(self, answer, prompt, **_):\n    self.total, self.mark = 1, random.choice([None, '!'])\n    \
         return self.mark\n  def add(self, n: int):\n    {DOCSTRING}\n    self.total += n\n    return self.total\n  \
         def get_reward(self): return self.total + bool(self.mark)\n\
         def marked(prompts, environments, trainer_state, **_):\n    \
         if trainer_state.global_step == 2 and os.path.exists(__file__ + '.stop'): os._exit(1)\n    \
         return [p[0]['content'] == 'Go' + (e.mark or '') for p, e in zip(prompts, environments)]"
    );
    let options = train(
        "--environment @t.py:Sum --reward-funcs @t.py --max-steps 4 --num-iterations 2 --save-steps 1 --lr 1e-5",
    );
    let [calm, broken] = [(); 2].map(|()| with_source(&source));
    calm.succeed(&options);
    let lines = calm.lines("out/completions.jsonl");
    let is_marked = |line: &Value| line["prompt"].as_str().unwrap().contains("Go!");
    assert!(lines.iter().any(is_marked) && !lines.iter().all(is_marked));
    for line in &lines {
        assert_eq!(line["rewards"], json!({"marked": 1.0, "Sum": 2.0 + f64::from(is_marked(line))}));
    }
    write(&broken, "t.py.stop", "");
    broken.fail(&options, 1, "ended without an answer");
    std::fs::remove_file(broken.path("t.py.stop")).unwrap();
    // So that it goes on from a stored rollout.
    std::fs::remove_dir_all(broken.path("out/checkpoint-2")).unwrap();
    assert!(broken.succeed(&options).1.contains("resuming after step 1"));
    assert!(broken.adapter_bytes("out") == calm.adapter_bytes("out"));
}

#[test]
fn a_finished_group_is_rewarded_while_another_has_turns_to_come() {
    // The second row's tool answers only once the first row has had its reward.
    let scratch = with_source(&format!(
        "import asyncio\nrewarded = []\nclass Slow:\n  def reset(self, answer, **_): self.waits = answer == 'b'\n  \
         async def add(self, n: int):\n    {DOCSTRING}\n    while self.waits and not rewarded: await asyncio.sleep(0.01)\n    \
         return 2\n  def get_reward(self): return rewarded.append(1) or 1"
    ));
    write_rows(&scratch, "rows.jsonl", &["a", "b"].map(|answer| json!({"question": "Go", "answer": answer})));
    scratch.succeed(&train("--environment @t.py:Slow --batch-size 16 --tool-timeout 20"));
    let metrics = &scratch.lines("out/metrics.jsonl")[0];
    assert!(metrics["tools/call_frequency"] == 1.0 && metrics["tools/failure_frequency"] == 0.0);
}

#[test]
fn what_tools_cannot_work_with_is_refused() {
    let good = format!("def add(n: int):\n    {DOCSTRING}\nclass Bare: pass");
    for (source, more, cause) in [
        ("def add(n): pass", "", "has no docstring"),
        ("def add(n):\n    'Adds.'", "", "needs a type hint"),
        (&good, "--chat-template chatml", "writes no tool calls"),
        (&good, "--environment @t.py:Bare", "has no `reset`"),
        (&good, "--max-prompt-length 24", "with its tools"),
        (&good, "--columns prompt=question", "is no chat"),
        (&good, "--score exact --eval-dataset @rows.jsonl", "answers without tools"),
    ] {
        with_source(source).fail(&train(&format!("--tools @t.py --reward exact {more}")), 2, cause);
    }
}

#[derive(Default)]
struct Sum(i64);

impl Environment for Sum {
    fn tools(&self) -> Vec<Value> {
        vec![schema()]
    }

    fn reset(&mut self, row: &Map<String, Value>, _: u64) -> Result<Option<String>, ToolError> {
        self.0 = row["answer"].as_str().unwrap().len() as i64;
        Ok(Some("!".into()))
    }

    fn call(&mut self, call: &ToolCall) -> Result<String, ToolError> {
        self.0 += call.arguments["n"].as_i64().ok_or("no number")?;
        Ok(self.0.to_string())
    }

    fn reward(&mut self) -> Option<f64> {
        Some(self.0 as f64)
    }
}

#[test]
fn an_environment_may_be_written_in_rust() {
    let scratch = with_source("");
    let model = crate::common::fixtures().join("qwen3");
    let mut config = TrainConfig::sft(model.to_str().unwrap(), scratch.path("rows.jsonl"))
        .with_output_dir(scratch.path("out"));
    (config.method, config.model.adapter) = (Method::Grpo, Some(CALLER.path("sft/adapter")));
    (config.model.device, config.data.dataset_cache_dir) =
        (trainer::DeviceChoice::Cpu, Some(scratch.path("cache")));
    (config.schedule.max_steps, config.objective.sampling.temperature) = (Some(2), Some(0.25));
    Run::new(&config).with_environment(Sum::default).train(|_| {}).unwrap();
    let lines = scratch.lines("out/completions.jsonl");
    assert_eq!(lines.len(), 16);
    for line in lines {
        assert!(
            line["rewards"] == json!({"environment": 2.0}) && line["turns"][1]["content"] == "2",
            "{line}"
        );
        assert!(line["prompt"].as_str().unwrap().contains("Go!"));
    }
}
