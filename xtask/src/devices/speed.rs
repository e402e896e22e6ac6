//! Two processes of one thread each, beside one such process.

use anyhow::{Context, Result};

use super::{Setting, mpich, on_cpu};
use crate::MODEL;
use crate::program::Program;
use crate::verdict::Verdict;

const STEPS: usize = 5;
const ROUNDS: usize = 2;
const GOAL: f64 = 1.85;

pub fn check(setting: &Setting<'_>, verdict: &mut Verdict) -> Result<()> {
    let options = on_cpu(&mpich()?)?.without("--dtype").env("RAYON_NUM_THREADS", "1").with("--model", MODEL);
    let options = options.with("--dataset", setting.gsm8k.context("`speed` needs --gsm8k")?);
    let options =
        options.and(&format!("--max-steps {STEPS} --train-limit 200 --save-strategy no --lora-r 16"));
    // Both take the same examples in each step. The first step warms up.
    let rate = |more| {
        let steps =
            Program::Temper(setting.temper).train(&options.and(more), &setting.folder()?, STEPS)?.steps;
        let (first, last) = (&steps[0], &steps[STEPS - 1]);
        Ok::<_, anyhow::Error>((last.num_tokens - first.num_tokens) / (last.elapsed_s - first.elapsed_s))
    };
    let (mut one, mut two) = (0.0, 0.0);
    for _ in 0..ROUNDS {
        one += rate("--gradient-accumulation-steps 2")? / ROUNDS as f64;
        two += rate("--nproc-per-node 2")? / ROUNDS as f64;
    }
    let claim = format!(
        "two processes take {two:.0} tokens/s, and one {one:.0}: {:.2} times, goal {GOAL}",
        two / one
    );
    verdict.check(two / one >= GOAL, claim);
    Ok(())
}
