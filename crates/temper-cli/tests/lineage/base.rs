//! The base is known by its weights.

use std::fs;

use crate::common::Scratch;
use crate::{EVAL, HUB_MODEL, TRAIN, commit};

const CHATS: &str = "--dataset chats.jsonl --lr-scheduler-type constant --quantization none";
const OTHER: &str = "has other weights than the adapter was trained on";

#[test]
fn every_command_refuses_a_replaced_base_unless_it_is_meant() {
    let scratch = Scratch::new();
    scratch.copy("qwen3", "base");
    let train = format!("{TRAIN} {CHATS} --model @base --output-dir @run");
    scratch.succeed(&train);
    scratch.tune("base");
    for (command, cause) in [
        (format!("{EVAL} --adapter @run/adapter --dataset chats.jsonl"), OTHER),
        ("generate --device cpu --adapter @run/adapter --max-new-tokens 1 Hi".into(), OTHER),
        ("export --adapter @run/adapter --output-dir @merged".into(), OTHER),
        (format!("{TRAIN} {CHATS} --adapter @run/adapter --output-dir @next"), OTHER),
        (format!("{train} --max-steps 2"), "the model's weights have changed"),
    ] {
        scratch.fail(&command, 1, cause);
        scratch.succeed(&format!("{command} --allow-other-base"));
    }
    // What was trained since belongs to the new weights.
    scratch.eval("--adapter @next/adapter --dataset chats.jsonl");
    scratch.fail(&format!("{EVAL} --model qwen3 --adapter @next/adapter --dataset chats.jsonl"), 1, OTHER);
}

#[test]
fn the_library_refuses_an_adapter_for_other_weights() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("{TRAIN} {CHATS} --model qwen3 --output-dir @run"));
    scratch.copy("qwen3", "base");
    let load = || {
        let mut options = trainer::ModelOptions::new(scratch.path("base").to_str().unwrap());
        options.device = trainer::DeviceChoice::Cpu;
        trainer::Trainer::load(&options, |_| {})?.load_adapter(scratch.path("run/adapter"), 0)
    };
    load().unwrap();
    scratch.tune("base");
    assert!(matches!(load(), Err(trainer::Error::OtherBase { .. })));
}

#[test]
fn a_run_follows_its_weights_from_folder_to_folder_and_to_the_hub() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("{TRAIN} {CHATS} --model qwen3 --max-steps 3 --output-dir @whole"));
    scratch.copy("qwen3", "first");
    scratch.succeed(&format!("{TRAIN} {CHATS} --model @first --output-dir @run"));
    fs::rename(scratch.path("first"), scratch.path("second")).unwrap();
    scratch.fail(&format!("{EVAL} --adapter @run/adapter --dataset chats.jsonl"), 2, "say where it is now");
    scratch.publish(1);
    for (steps, model) in [(2, "@second"), (3, HUB_MODEL)] {
        let (_, err) = scratch
            .succeed(&format!("{TRAIN} {CHATS} --model {model} --max-steps {steps} --output-dir @run"));
        assert!(err.contains("resuming after step"), "{err}");
    }
    assert!(scratch.adapter_bytes("run") == scratch.adapter_bytes("whole"));
}

#[test]
fn the_commit_is_kept_when_main_moves() {
    let (scratch, train) = (Scratch::new(), format!("{TRAIN} {CHATS} --model {HUB_MODEL}"));
    scratch.publish(1);
    scratch.succeed(&format!("{train} --max-steps 2 --output-dir @whole"));
    scratch.succeed(&format!("{train} --output-dir @run"));
    scratch.succeed(&format!("{train} --revision main --output-dir @named"));
    let options = "--adapter @whole/adapter --dataset chats.jsonl --quantization none";
    let before = scratch.eval(options);

    scratch.tune(&scratch.publish(2));
    scratch.fail(
        &format!("{train} --max-steps 2 --revision main --output-dir @run"),
        1,
        "weights have changed",
    );
    for (run, more) in [("run", ""), ("named", "--revision main")] {
        scratch.succeed(&format!("{train} {more} --max-steps 2 --output-dir @{run}"));
        assert!(scratch.adapter_bytes(run) == scratch.adapter_bytes("whole"));
        assert_eq!(scratch.read(&format!("{run}/adapter/adapter_config.json"))["revision"], commit(1));
    }
    scratch.fail(&format!("{EVAL} {options} --revision main"), 1, OTHER);
    // PEFT's own key is enough.
    fs::remove_file(scratch.path("whole/adapter/temper.json")).unwrap();
    assert_eq!(scratch.eval(options), before);
    assert_ne!(scratch.eval(&format!("{options} --revision main")), before);
}

#[test]
fn the_original_may_stand_for_a_quantised_checkpoint() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("{TRAIN} --dataset chats.jsonl --model qwen3-nf4 --output-dir @run"));
    let export = "export --adapter @run/adapter --base original --dtype f32";
    let (_, err) = scratch.succeed(&format!("{export} --model qwen3 --output-dir @merged"));
    assert!(err.contains("for the original of the quantised checkpoint"), "{err}");
    scratch.fail(&format!("{export} --model qwen2 --output-dir @other"), 1, OTHER);
}
