//! Training, evaluating and generating as a user would.

mod common;

use common::{Scratch, assert_near};

const TRAIN: &str = "train --device cpu --model qwen3 --dataset chats.jsonl";

#[test]
fn a_trained_adapter_knows_its_model_and_lowers_the_loss() {
    let scratch = Scratch::new();
    let (out, err) = scratch.succeed(&format!(
        "{TRAIN} --eval-dataset chats.jsonl --output_dir @out --num_train_epochs 2.5 --lr 5e-3 --quantization none --lora-r 4"
    ));
    assert_eq!(out.trim(), scratch.path("out/adapter").to_str().unwrap());
    assert!(err.contains("trainable parameters: 9,728 of"), "{err}");

    let lines = scratch.lines("out/metrics.jsonl");
    let (last, steps) = lines.split_last().unwrap();
    // Eight steps, and an evaluation at the start, after each of the two whole epochs and at the end.
    assert!(steps.len() == 11 && last["step"] == 8 && last.get("loss").is_none());
    let before =
        scratch.json("eval --device cpu --model qwen3 --quantization none --dataset chats.jsonl --json");
    let after = scratch.json("eval --device cpu --adapter @out/adapter --dataset chats.jsonl --json");
    assert_eq!([&before["loss"], &after["loss"]], [&steps[0]["eval_loss"], &last["eval_loss"]]);
    assert!(after["loss"].as_f64().unwrap() < 0.9 * before["loss"].as_f64().unwrap());

    let answer = |model| {
        scratch.succeed(&format!("generate --device cpu {model} --prompt Hello --max-new-tokens 8")).0
    };
    assert_ne!(answer("--adapter @out/adapter"), answer("--model qwen3 --quantization none"));
}

#[test]
fn the_seed_alone_decides_the_adapter() {
    let scratch = Scratch::new();
    let train = |name: &str, options: &str, threads: &str| {
        let mut command = scratch
            .command(&format!("{TRAIN} --max-steps 5 --lora-dropout 0.1 --output-dir @{name} {options}"));
        assert!(command.env("RAYON_NUM_THREADS", threads).output().unwrap().status.success());
        scratch.adapter_bytes(name)
    };
    let first = train("first", "", "1");
    assert!(first == train("again", "--gradient-checkpointing False", "3"));
    assert!(first != train("other", "--seed 1", "1"));
}

#[test]
fn any_split_of_a_step_gives_the_same_updates() {
    let scratch = Scratch::new();
    let common = format!("{TRAIN} --dtype f32 --max-steps 6 --learning-rate 5e-3 --lora-dropout 0.1");
    scratch.succeed(&format!("{common} --output-dir @whole --batch-size 6"));
    scratch.succeed(&format!(
        "{common} --output-dir @split --batch-size 2 --gradient-accumulation-steps 3 --logging-steps 2"
    ));
    let (whole, split) = (scratch.lines("whole/metrics.jsonl"), scratch.lines("split/metrics.jsonl"));
    assert_eq!(split.len(), 3);
    for (pair, line) in whole.chunks(2).zip(&split) {
        let mean = pair.iter().map(|step| step["loss"].as_f64().unwrap()).sum::<f64>() / 2.0;
        assert_near(&line["loss"], &mean.into(), 1e-5);
        assert_near(&line["grad_norm"], &pair[1]["grad_norm"], 1e-4);
    }
}

#[test]
fn bad_options_stop_before_anything_is_written() {
    let scratch = Scratch::new();
    for (options, code, cause) in [
        ("--lora-r 0", 2, "--lora-r"),
        ("--learning-rate nan", 2, "--learning-rate: NaN"),
        ("--learning-rate -1", 2, "--learning-rate: -1"),
        ("--lora-dropout 1", 2, "--lora-dropout"),
        ("--per-device-train-batch-size 0", 2, "--per-device-train-batch-size"),
        ("--num-train-epochs 0", 2, "--num-train-epochs"),
        ("--max-grad-norm inf", 2, "--max-grad-norm"),
        ("--device tpu", 2, "the devices are"),
        ("--device cuda:99", 1, "--device cuda"),
        ("--lora-target-modules query", 1, "this model has q_proj, k_proj"),
        ("--adapter llama/adapter", 1, "made for another model"),
        ("--adapter qwen3-nf4", 1, "has no adapter_config.json"),
        ("--adapter ./absent", 1, "there is no such folder"),
        ("--model ./absent", 1, "absent"),
    ] {
        scratch.fail(&format!("{TRAIN} --output-dir @out {options}"), code, cause);
        assert!(
            !scratch.path("out/adapter").exists() && !scratch.path("out/metrics.jsonl").exists(),
            "{options}"
        );
    }
}

#[test]
fn bad_data_is_named_by_its_line() {
    let scratch = Scratch::new();
    let good =
        r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}"#;
    for (rows, cause) in [
        (format!("{good}\n{{\"messages\": [\n"), "rows.jsonl:2"),
        (String::new(), "rows.jsonl"),
        (r#"{"title": "a", "body": "b"}"#.into(), "title"),
        (format!("{good}\n{}", r#"{"messages": [{"role": "user", "content": "Hi"}]}"#), "assistant"),
    ] {
        std::fs::write(scratch.path("rows.jsonl"), rows).unwrap();
        scratch.fail("train --device cpu --model qwen3 --dataset @rows.jsonl --output-dir @out", 1, cause);
    }
}

#[test]
fn a_diverging_run_stops_and_saves_no_adapter() {
    let scratch = Scratch::new();
    scratch.fail(
        &format!("{TRAIN} --output-dir @out --max-steps 9 --learning-rate 1e30"),
        1,
        "lower --learning-rate",
    );
    assert!(!scratch.path("out/adapter").exists());
}

#[test]
fn options_without_effect_are_pointed_out() {
    let options = "--adapter qwen3/adapter --lora-r 8 --lr-scheduler-type constant --warmup-steps 2";
    let (_, err) = Scratch::new().succeed(&format!("{TRAIN} --output-dir @out --max-steps 1 {options}"));
    assert!(err.contains("--lora-r has no effect") && err.contains("has no warm-up"), "{err}");
}

#[test]
fn a_file_of_prompts_gets_the_answers_that_each_gets_alone() {
    let (scratch, generate) = (Scratch::new(), "generate --device cpu --model qwen3 --max-new-tokens 6");
    let (out, _) = scratch.succeed(&format!("{generate} --prompts prompts.jsonl"));
    let first: serde_json::Value = serde_json::from_str(out.lines().next().unwrap()).unwrap();
    assert!(out.lines().count() == 24 && first["columns"]["answer"] == "Hello!");
    assert_eq!(
        scratch.succeed(&format!("{generate} Hi")).0,
        format!("{}\n", first["completion"].as_str().unwrap())
    );
}

#[test]
fn token_accuracy_counts_the_targets_that_greedy_decoding_writes() {
    let (scratch, model) = (Scratch::new(), "--device cpu --model qwen3 --dtype f32");
    let row = serde_json::json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]});
    std::fs::write(scratch.path("one.jsonl"), row.to_string()).unwrap();
    let accuracy = |more: &str| {
        scratch.json(&format!("eval {model} --dataset @one.jsonl --json {more}"))["mean_token_accuracy"]
            .as_f64()
            .unwrap()
    };
    scratch
        .succeed(&format!("train {model} --dataset @one.jsonl --max-steps 60 --lr 5e-3 --output-dir @out"));
    assert_eq!(scratch.succeed(&format!("generate {model} --adapter @out/adapter Hi")).0, "Hello there\n");
    assert!(accuracy("") < 0.3 && accuracy("--adapter @out/adapter") == 1.0);
}

#[test]
fn a_system_prompt_that_is_computed_once_gives_the_same_steps() {
    let scratch = Scratch::new();
    let chat = |number: usize| {
        let turns =
            [("system", "Answer in few words, and never guess.".into()), ("user", format!("{number}?"))];
        let turns = turns.into_iter().chain([("assistant", format!("It is {}.", number * 7))]);
        let turns: Vec<_> =
            turns.map(|(role, content)| serde_json::json!({"role": role, "content": content})).collect();
        format!("{}\n", serde_json::json!({ "messages": turns }))
    };
    std::fs::write(scratch.path("chats.jsonl"), (0..12).map(chat).collect::<String>()).unwrap();
    // Chats that go through the model one at a time can share nothing.
    let [together, apart] = [("together", 4096), ("apart", 1)].map(|(name, tokens)| {
        let options =
            "--device cpu --model qwen3 --dataset @chats.jsonl --dtype f32 --batch-size 4 --lr 1e-3";
        scratch.succeed(&format!(
            "train {options} --max-steps 3 --micro-batch-tokens {tokens} --output-dir @{name}"
        ));
        scratch.lines(&format!("{name}/metrics.jsonl"))
    });
    assert_eq!(together.len(), 3);
    for (together, apart) in together.iter().zip(&apart) {
        for name in ["loss", "grad_norm", "num_tokens"] {
            common::assert_near(&together[name], &apart[name], 1e-5);
        }
    }
}
