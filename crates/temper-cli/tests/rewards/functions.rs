//! `--reward-funcs`, and rewards that do not apply.

use serde_json::{Value, json};

use crate::common::Scratch;
use crate::{GRPO, write, write_rows};

/// Two rows, of which one has a `level`, and `source` as `r.py`.
fn with_source(source: &str) -> Scratch {
    let scratch = Scratch::new();
    let rows =
        [json!({"question": "One?", "answer": "1", "level": 3}), json!({"question": "Two?", "answer": "2"})];
    write_rows(&scratch, "rows.jsonl", &rows);
    write(&scratch, "r.py", source);
    scratch
}

fn train(more: &str) -> String {
    format!("train {GRPO} --dataset @rows.jsonl --output-dir @out {more}")
}

#[test]
fn a_function_gets_what_trl_gives_it_and_may_print() {
    let scratch = with_source(
        r#"
import os, sys
print("[1, 2]")
def helper(completions): raise SystemExit
def seen(prompts, completions, completion_ids, solution, trainer_state, log_extra, log_metric, **columns):
    os.system("echo from a child"); sys.stdin.read()
    state = [trainer_state.global_step, trainer_state.max_steps]
    rows = zip(prompts, completions, completion_ids, solution, columns["question"], columns["level"])
    log_extra("seen", [[*row, state] for row in rows])
    log_metric("size", len(prompts))
    return [True, 0.5]
async def levelled(completions, level, **_):
    return [one and one + place for place, one in enumerate(level)]
"#,
    );
    let (out, err) = scratch.succeed(&train("--max-steps 2 --reward-funcs @r.py --reward-weights 1 10"));
    assert!(err.contains("[1, 2]") && err.contains("from a child") && !out.contains("child"), "{err}");
    let lines = scratch.lines("out/completions.jsonl");
    for (place, line) in lines.iter().enumerate() {
        let (question, answer, level) =
            [("One?", "1", json!(3)), ("Two?", "2", Value::Null)][place / 2 % 2].clone();
        let turns = [("user", json!(question)), ("assistant", line["completion"].clone())];
        let [prompt, completion] = turns.map(|(role, content)| json!([{"role": role, "content": content}]));
        let expected =
            json!([prompt, completion, line["completion_ids"], answer, question, level, [place / 4, 2]]);
        assert_eq!(line["extras"]["seen"], expected);
    }
    assert_eq!(
        Value::from_iter(lines[..4].iter().map(|line| line["reward"].clone())),
        json!([31.0, 40.5, 1.0, 0.5])
    );
    let metrics = &scratch.lines("out/metrics.jsonl")[0];
    let names = ["rewards/seen/mean", "rewards/levelled/mean", "rewards/levelled/frac_unscored", "size"];
    assert_eq!(names.map(|name| metrics[name].as_f64().unwrap()), [0.75, 3.5, 0.5, 2.0]);
}

#[test]
fn a_plain_prompt_is_a_string_and_a_module_or_a_factory_may_be_named() {
    let scratch = with_source("");
    write_rows(&scratch, "rows.jsonl", &[json!({"prompt": "Say"}), json!({"prompt": "Write"})]);
    // It stands in for TRL's package.
    std::fs::create_dir(scratch.path("trl")).unwrap();
    let source = "def get_length(scale=1):\n    def length(prompts, completions, **_):\n        \
                  return [scale * len(a + b[:0]) for a, b in zip(prompts, completions)]\n    return length";
    write(&scratch, "trl/rewards.py", source);
    write(&scratch, "trl/__init__.py", "");
    let mut command = scratch.command(&train("--reward-funcs get_length trl.rewards.get_length(scale=0.5)"));
    assert!(command.env("PYTHONPATH", scratch.path("")).output().unwrap().status.success());
    assert_eq!(scratch.lines("out/completions.jsonl")[2]["rewards"], json!({"length": 5.0, "length_2": 2.5}));
}

#[test]
fn a_completion_that_no_reward_applies_to_has_no_advantage() {
    let scratch = with_source("import sys\nfor line in sys.stdin: print('[1, null, 0]')");
    let mut command = scratch.command(&train("--num-generations 3 --batch-size 6 --scale-rewards none"));
    let output = command.arg(format!("--reward-command=python3 {}", scratch.path("r.py").display())).output();
    assert!(output.unwrap().status.success());
    let found = scratch
        .lines("out/completions.jsonl")
        .into_iter()
        .map(|line| json!([line["reward"], line["advantage"]]));
    assert_eq!(Value::from_iter(found.take(3)), json!([[1.0, 0.5], [null, 0.0], [0.0, -0.5]]));
    assert_eq!(scratch.lines("out/metrics.jsonl")[0]["reward"], 0.5);
}

#[test]
fn coroutines_reward_several_groups_side_by_side() {
    // Neither group's reward returns until both have begun.
    let scratch = with_source(
        "import asyncio\nbegun = []\nasync def together(completions, **_):\n    begun.append(1)\n    \
         while len(begun) < 2: await asyncio.sleep(0.01)\n    return [0, 1]",
    );
    scratch.succeed(&train("--reward-funcs @r.py --reward-timeout 20"));
}

#[test]
fn each_fault_is_named() {
    for (body, more, code, cause) in [
        ("return [1 / 0]", "", 1, "r.py\", line 2, in r\n    return [1 / 0]"),
        ("return [1]", "", 1, "1 scores for 2 completions"),
        ("return ['1', 2]", "", 1, "must be a finite number or None"),
        ("return 1", "", 1, "must return a list"),
        ("import os; os._exit(7)", "", 1, "exit status: 7"),
        ("import time; time.sleep(9)", "--reward-timeout 0.2", 1, "raise --reward-timeout"),
        ("return (", "", 2, "SyntaxError"),
        ("pass\nimport absent_package", "", 2, "name another with --python"),
        ("pass", "--python @absent", 2, "cannot start"),
        ("pass", "--reward-weights 1 2", 2, "2 for 1 reward(s)"),
        ("pass", "--reward-funcs @r.py:other", 2, "has no `other`"),
        ("pass", "--reward-funcs @r.py:rr", 2, "did you mean `r`?"),
        ("pass", "--reward r.py", 2, "a Python file goes in --reward-funcs"),
        ("pass\ndef s(completions, tests, **_): pass", "", 1, "it takes `tests`"),
    ] {
        let scratch = with_source(&format!("def r(completions, **_):\n    {body}"));
        let source = if more.contains("--reward-funcs") { "" } else { "--reward-funcs @r.py" };
        scratch.fail(&train(&format!("{source} {more}")), code, cause);
    }
}

#[test]
fn a_row_without_the_reference_is_refused_or_counted() {
    let scratch = with_source("def r(completions, solution, **_): return [int(one) for one in solution]");
    write_rows(
        &scratch,
        "rows.jsonl",
        &[json!({"question": "One?", "ground_truth": 7}), json!({"question": "Two?"})],
    );
    scratch.fail(&train("--reward-funcs @r.py"), 1, "rows.jsonl:2: the r reward cannot score");
    let (_, err) =
        scratch.succeed(&train("--reward-funcs @r.py --reward numeric --skip-invalid --batch-size 2"));
    assert!(
        err.contains("rows.jsonl:2") && scratch.lines("out/completions.jsonl")[0]["rewards"]["r"] == 7.0,
        "{err}"
    );
}

#[test]
fn a_crash_is_retried_to_the_same_bytes_and_an_edit_is_noticed() {
    let source = |fault: &str| {
        format!(
            "import os\ndef r(completions, trainer_state, **_):\n    {fault}\n    return [len(c[0]['content']) for c in completions]"
        )
    };
    let (calm, options) = (with_source(&source("pass")), "--reward-funcs @r.py --max-steps 2 --save-steps 1");
    calm.succeed(&train(options));
    let once =
        "if trainer_state.global_step and not os.path.exists(m := __file__ + '.x'): os.mkdir(m); 1 / 0";
    let retried = with_source(&source(once));
    assert!(
        retried.succeed(&train(&format!("{options} --max-retries 1"))).1.contains("resuming after step 1")
    );

    let edited = with_source(&source(once));
    edited.fail(&train(options), 1, "ZeroDivisionError");
    write(&edited, "r.py", &source("pass"));
    edited.fail(&train(options), 1, "--allow-edited-reward");
    edited.succeed(&train(&format!("{options} --allow-edited-reward")));
    assert!([retried, edited].iter().all(|other| other.adapter_bytes("out") == calm.adapter_bytes("out")));
}

#[test]
fn an_adapters_record_names_no_code_and_none_is_taken_from_it() {
    let scratch = with_source("def r(completions, **_): return [0, 1]");
    scratch.succeed(&train("--reward-funcs @r.py --python python3"));
    let record = std::fs::read_to_string(scratch.path("out/adapter/temper.json")).unwrap();
    assert!(!record.contains("r.py") && !record.contains("python3"), "{record}");
    crate::common::edit(&scratch, "out/adapter/temper.json", |record| {
        let options = &mut record["objective"]["options"];
        (options["reward-funcs"], options["tools"], options["environment"]) =
            (json!(["a.py"]), json!(["a.py"]), json!("a.py:A"));
    });
    let (_, err) =
        scratch.succeed("eval --method grpo --device cpu --adapter @out/adapter --dataset @rows.jsonl");
    assert!(err.contains("give the run's rewards again"), "{err}");
}

#[test]
fn a_recipe_keeps_each_weight_with_its_reward_and_its_run_can_be_repeated() {
    let scratch = with_source("def r(completions, **_): return [0.25, 0.5]");
    let [rows, file] = ["rows.jsonl", "r.py"].map(|name| scratch.path(name).display().to_string());
    let recipe = format!(
        "model_name_or_path: qwen3\ndataset_name: {rows}\nreward_funcs: ['{file}:r', tag_count]\nreward_weights: [4, 9]\n\
         normalize_advantages: true\nrepetition_penalty: 1.2\ngeneration_kwargs: {{stop_strings: [e]}}\n\
         per_device_train_batch_size: 2\nmax_completion_length: 4\nmax_steps: 1\n"
    );
    write(&scratch, "recipe.yaml", &recipe);
    scratch.succeed("train @recipe.yaml --device cpu --output-dir @out");
    let settings = crate::common::read_json(&scratch.path("out/training_config.json"));
    let found = ["loss_type", "beta", "num_generations", "stop_strings"].map(|name| settings[name].clone());
    assert_eq!(json!(found), json!(["rloo", 0.05, 2, ["e"]]));
    assert_eq!(scratch.lines("out/completions.jsonl")[1]["reward"], 2.0);
    scratch.succeed("train @out/training_config.json --output-dir @again");
    assert!(scratch.adapter_bytes("again") == scratch.adapter_bytes("out"));
}
