//! Config files, the environment, other programs' spellings, sweeps and reports.

mod common;

use std::fs;

use common::Scratch;
use serde_json::{Value, json};

const BASE: &str = "--device cpu --model qwen3 --dataset chats.jsonl";

fn recorded(scratch: &Scratch, run: &str) -> Value {
    serde_json::from_slice(&fs::read(scratch.path(run).join("training_config.json")).unwrap()).unwrap()
}

#[test]
fn every_kind_of_source_gives_the_same_run() {
    let scratch = Scratch::new();
    let flags = "--lr 1e-3 --max_steps 2 --batch_size 3 --max_seq_len 99 --no_4bit --bf16 False --lora_r 4 --target_modules q_proj v_proj";
    scratch.succeed(&format!("train {BASE} {flags} --output-dir @flags"));
    let toml = "learning_rate = 1e-3\nmax_steps = 2\nbatch-size = 3\nmax_length = 99\nquantization = 'none'\ndtype = 'float32'\n\
                [lora]\nr = 4\ntarget_modules = ['q_proj', 'v_proj']\n";
    let yaml = "training:\n  lr: 1e-3\n  max_steps: 2.0\n  per_device_train_batch_size: 3\nmax_seq_length: 99\nload_in_4bit: false\n\
                bf16: false\nfp16: false\nlora_r: 4\nlora_target_modules:\n  - q_proj\n  - v_proj\nadapter: null\n";
    let dotenv = "# shared\nexport LEARNING_RATE=1e-3\nMAX_STEPS=2\nBATCH_SIZE=\"3\"\nMAX_SEQ_LEN=99 # short\nUSE_4BIT=0\nBF16=no\nFP16=0\nLORA_R=4\n\
                  LORA_TARGET_MODULES=q_proj, v_proj\nTRAIN_LIMIT=0\nSEED=\nAPI_KEY=hunter2\n";
    let utf16 = |text: &str| {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    for (name, text) in [("a.toml", toml), ("a.yaml", yaml), (".env", dotenv)] {
        for (index, bytes) in
            [text.into(), format!("\u{feff}{text}").into_bytes(), utf16(text)].into_iter().enumerate()
        {
            fs::write(scratch.path(name), bytes).unwrap();
            let (_, err) = scratch.succeed(&format!("train @{name} {BASE} --output-dir @run{name}{index}"));
            assert!(
                scratch.adapter_bytes(&format!("run{name}{index}")) == scratch.adapter_bytes("flags"),
                "{name}"
            );
            assert!(!err.contains("hunter2") && err.contains("API_KEY") == (name == ".env"), "{err}");
        }
    }
    scratch.succeed("train @flags/training_config.json --output-dir @again");
    assert!(scratch.adapter_bytes("again") == scratch.adapter_bytes("flags"));
    assert!(scratch.succeed("train @flags/training_config.json").1.contains("already finished"));
}

#[test]
fn flags_override_the_environment_which_overrides_files() {
    let scratch = Scratch::new();
    fs::write(
        scratch.path("first.json"),
        r#"{"seed": 1, "lora_r": 1, "max_length": 101, "weight_decay": 0.5, "dataset": ["absent"]}"#,
    )
    .unwrap();
    fs::write(scratch.path("second.toml"), "seed = 2\nlora_r = 2\nmax_length = 102").unwrap();
    for (more, name, rank) in [("--from-env", "named", 3), ("--output-dir @plain", "plain", 2)] {
        let mut command =
            scratch.command(&format!("train @first.json @second.toml {BASE} --max-steps 1 --seed 4 {more}"));
        command.envs([
            ("TRAIN_SEED", "3"),
            ("TEMPER_LORA_R", "3"),
            ("OUTPUT_NAME", "named"),
            ("METHOD", "other"),
        ]);
        assert!(command.env("OUTPUT_DIR", scratch.path("")).output().unwrap().status.success());
        let settings = recorded(&scratch, name);
        let found = ["seed", "lora_r", "max_length", "weight_decay"].map(|name| settings[name].clone());
        assert_eq!(found, [json!(4), json!(rank), json!(102), json!(0.5)]);
    }
}

#[test]
fn bf16_turned_off_in_a_dotenv_file_means_f16() {
    let scratch = Scratch::new();
    for (text, dtype) in [("BF16=0", "f16"), ("BF16=1", "bf16"), ("DTYPE=f32\nBF16=0", "f32")] {
        fs::write(scratch.path(".env"), text).unwrap();
        scratch.succeed(&format!("train @.env {BASE} --max-steps 1 --output-dir @{dtype}"));
        assert_eq!(recorded(&scratch, dtype)["dtype"], dtype);
    }
}

#[test]
fn a_fault_in_a_file_names_the_file_and_the_key() {
    let scratch = Scratch::new();
    for (name, text, code, cause) in [
        (
            "a.toml",
            "lerning_rate = 1",
            2,
            "a.toml: `lerning_rate`: there is no such setting; did you mean `learning_rate`?",
        ),
        ("a.toml", "max_steps = 'many'", 2, "a.toml: `max_steps`: invalid value 'many'"),
        ("a.toml", "seed = [1, 2]", 2, "a.toml: `seed`"),
        ("a.toml", "lr = 1\nlearning_rate = 2", 2, "is the same setting"),
        ("a.toml", "[evaluation]\nseed = 1", 2, "`evaluation.seed`: there is no such setting"),
        ("a.toml", "[critic]\nmodel = 'large'", 2, "`critic.model`: there is no such setting"),
        ("a.yaml", "sede: null", 2, "`sede`"),
        ("a.yaml", "seed: 1\nseed: 2", 1, "duplicate"),
        ("a.json", r#"{"seed": 1, "seed": 2}"#, 1, "duplicate"),
        ("a.toml", "seed = ", 1, "line 1"),
        ("a.yaml", "- seed", 1, "settings by name"),
        ("a.json", r#"{"format_version": 99}"#, 1, "a newer temper"),
        ("a.jsonl", "{}", 1, "use --dataset"),
        (".env", "BF16=maybe", 2, "`BF16`: it must be true or false"),
    ] {
        fs::write(scratch.path(name), text).unwrap();
        scratch.fail(&format!("train @{name} {BASE} --output-dir @out"), code, cause);
    }
}

#[test]
fn options_of_the_python_stack_get_a_notice() {
    let scratch = Scratch::new();
    let (_, err) = scratch.succeed(&format!(
        "train {BASE} --no_compile --dataloader_num_workers 4 --tf32 True --smoke --output-dir @out"
    ));
    assert!(err.contains("no effect here: --no_compile, --dataloader_num_workers, --tf32\n"), "{err}");
    assert!(scratch.lines("out/smoke/metrics.jsonl").len() == 20 && !scratch.path("out/adapter").exists());
}

#[test]
fn a_sweep_loads_once_ranks_its_trials_and_is_reported() {
    let (scratch, common) = (Scratch::new(), format!("{BASE} --max-steps 4 --eval-dataset @held.jsonl"));
    let held_out = json!({"messages": [{"role": "user", "content": "<script>alert(1)</script>"}, {"role": "assistant", "content": "The end."}]});
    fs::write(scratch.path("held.jsonl"), held_out.to_string()).unwrap();
    let (out, err) =
        scratch.succeed(&format!("sweep {common} --grid lr=1e30,0,3e-3 --grid lora_r=4 --output-dir @all"));
    let ranked: Vec<_> = out.lines().skip(1).map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert!(
        ranked == ["lr=3e-3", "lr=0", "lr=1e30"]
            && out.contains("failed")
            && err.matches("model: ").count() == 1,
        "{out}{err}"
    );
    scratch.succeed(&format!("train {common} --lr 3e-3 --lora-r 4 --output-dir @alone"));
    assert!(scratch.adapter_bytes("alone") == scratch.adapter_bytes("all/lr=3e-3_lora_r=4"));

    scratch.succeed("report @alone @all/lr=0_lora_r=4 --output @page.html");
    let page = fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script") && !page.contains("NaN"));
    assert!(
        page.contains("<th>learning_rate</th><td>0.003000</td><td>0</td>")
            && page.matches("<polyline").count() >= 8
    );
    scratch.fail(&format!("sweep {common} --grid lr=1,2 --grid learning-rate=3"), 2, "is the same run");
    scratch.fail("report @alone --output @alone/metrics.jsonl", 2, "must end in .html");
    scratch.fail("report @all", 1, "has no metrics.jsonl");
}

#[test]
fn evaluation_has_its_own_heading_and_is_repeatable_from_the_adapter() {
    let scratch = Scratch::new();
    fs::write(
        scratch.path("a.toml"),
        "system_prompt = 'Be brief.'\ndata_seed = 7\n[evaluation]\nsplit = 5\nbatch_size = 2",
    )
    .unwrap();
    scratch.succeed(&format!("train @a.toml {BASE} --max-steps 1 --output-dir @out"));
    let settings = recorded(&scratch, "out");
    assert!(settings["per_device_eval_batch_size"] == 2 && settings["per_device_train_batch_size"] == 8);
    let again = scratch.json(
        "eval --device cpu --adapter @out/adapter --dataset chats.jsonl --eval-split 5 --data-seed 7 --json",
    );
    common::assert_near(&again["loss"], &scratch.lines("out/metrics.jsonl")[2]["eval_loss"], 1e-9);
}
