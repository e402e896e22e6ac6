//! The main job on the simulated card: real weights in NF4 and real chats, with PEFT to read the adapter.

use anyhow::Result;

use super::rig::Rig;
use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace;

const STEPS: usize = 2;
const LIMIT: f64 = 1e-2;

pub fn check(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let python = Python::set_up()?;
    let model =
        Options::default().with("--model", python.model_folder(crate::MODEL)?).and("--quantization nf4");
    let options = (model.with("--dataset", workspace::path("examples/data/train.jsonl"))).and(&format!(
        "--max-steps {STEPS} --logging-steps 1 --per-device-train-batch-size 2 --learning-rate 2e-3"
    ));
    let card = rig.card(86).env("SIMULATED_CUDA_MIB", "2048");
    let (found, counts) = rig.count(&card, |card| rig.train(card, &options, STEPS))?;
    let expected = rig.train(&rig.cpu(), &options, STEPS)?;
    let products = counts.products();
    verdict.check(
        products > 0 && !found.stderr.contains("gives way"),
        format!("{}: {products} products went through cuBLASLt, and no kernel gave way", crate::MODEL),
    );
    for (found, expected) in found.steps.iter().zip(&expected.steps) {
        let losses =
            format!("step {}: loss {:.4}, and {:.4} on the CPU", found.step, found.loss, expected.loss);
        verdict.close(&losses, [(found.loss, expected.loss)], LIMIT);
    }

    let base =
        model.with("--dataset", workspace::path("examples/data/eval.jsonl")).and("--device cpu --dtype f32");
    let adapted = base.with("--adapter", &found.adapter);
    let [before, ours] = [&base, &adapted].map(|options| rig.temper.eval(options));
    let (before, ours, theirs) = (before?.loss, ours?.loss, Program::Peer(&python).eval(&adapted)?.loss);
    // Otherwise PEFT could ignore the adapter and still agree.
    verdict.check(
        ours < before * (1.0 - 5.0 * LIMIT),
        format!("the adapter matters: held-out loss {before:.4} without it, {ours:.4} with it"),
    );
    verdict.close(&format!("held-out loss, temper {ours:.4} and PEFT {theirs:.4}"), [(ours, theirs)], LIMIT);
    Ok(())
}
