//! RLOO, against what TRL's `RLOOTrainer` gave.

use serde_json::{Value, from_value};
use trainer::objectives::{Objective, Rloo, Scored};

use crate::GRPO;
use crate::common::{Scratch, assert_near, fixtures, read_json};

#[test]
fn its_loss_and_gradient_match() {
    let case = read_json(&fixtures().join("rloo.json"))["loss"].take();
    let [policy, old] =
        ["policy", "old"].map(|name| from_value::<Vec<Vec<f32>>>(case[name].clone()).unwrap());
    let scored = |(index, old)| {
        let mut scored = Scored::new(case["advantages"][index].as_f64().unwrap(), 1.0 / policy.len() as f64);
        scored.old = Some(old);
        scored
    };
    let (scored, mut rloo): (Vec<_>, _) =
        (old.into_iter().enumerate().map(scored).collect(), Rloo::default());
    rloo.epsilon = [0.1, 0.15];
    let loss = rloo.over(&scored).loss(&policy.iter().map(Vec::as_slice).collect::<Vec<_>>());
    assert_near(&loss.sum.into(), &case["loss"], 1e-6);
    let expected = from_value::<Vec<Vec<Value>>>(case["gradient"].clone()).unwrap().concat();
    assert!(loss.gradient.len() == expected.len() && loss.gradient.contains(&0.0));
    loss.gradient
        .iter()
        .zip(&expected)
        .for_each(|(found, expected)| assert_near(&(*found).into(), expected, 1e-6));
}

#[test]
fn its_updates_match_however_they_are_split() {
    for case in read_json(&fixtures().join("rloo.json"))["runs"].as_array().unwrap() {
        for more in ["", "--micro-batch-tokens 120"] {
            let scratch = Scratch::new();
            scratch.succeed(&format!("train {} {more} --output-dir @out", case["args"].as_str().unwrap()));
            let (found, steps) = (scratch.lines("out/metrics.jsonl"), case["steps"].as_array().unwrap());
            assert_eq!(found.len(), steps.len());
            for (found, expected) in found.iter().zip(steps) {
                assert_near(&found["grad_norm"], &expected["grad_norm"], 1e-5);
                for (name, expected) in expected.as_object().unwrap().iter().filter(|it| it.0 != "grad_norm")
                {
                    let gap = found[name].as_f64().unwrap() - expected.as_f64().unwrap();
                    assert!(gap.abs() <= 1e-5, "{name}: {found}");
                }
            }
        }
    }
}

#[test]
fn options_of_a_part_that_the_run_lacks_are_refused() {
    let scratch = Scratch::new();
    for (options, cause) in [
        ("--normalize-advantages", "it needs --loss-type rloo"),
        ("--loss-type rloo --scale-rewards batch", "--scale-rewards"),
        ("--judge-rubric Brief.", "it needs `judge`"),
        ("--max-tool-calling-iterations 2", "it needs --tools"),
    ] {
        scratch.fail(&format!("train {GRPO} --dataset prompts.jsonl {options} --output-dir @out"), 2, cause);
    }
}
