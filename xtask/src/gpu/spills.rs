//! The machine code that NVRTC makes for each generation of cards, which must keep its values in registers.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::rig::Rig;
use super::shapes;
use crate::process;
use crate::verdict::Verdict;

/// The starts of the names of kernels that must be among those that were compiled.
const EXPECTED: &str = "attend attend_backward low_rank nf4_decode log_probs rms_norm rope glu adamw delta";
const BEFORE_AMPERE: &str = "nf4_matvec";
const FROM_AMPERE: &str = "attend_pieces few_rows draw delta_solve experts route";

#[derive(Debug, PartialEq)]
struct Usage {
    kernel: String,
    registers: u64,
    /// Of each thread, in local memory.
    stack_bytes: u64,
}

/// Compiles every kernel that training and generation launch at real shapes, in the way that a card gets them.
pub fn check(rig: &Rig<'_>, verdict: &mut Verdict, capability: u32) -> Result<()> {
    let folder = rig.folder()?;
    let card = rig.idle_card(capability, 16_384).env("SIMULATED_CUDA_MODULES", &folder);
    let (one, generating) = (
        "--per-device-train-batch-size 1",
        "--method grpo --per-device-train-batch-size 4 --num-generations 4 --max-completion-length 3",
    );
    for (shape, options) in [
        (shapes::qwen3_1_7b(), generating),
        (shapes::qwen2_5_0_5b(), &format!("{one} --lora-dropout 0.1")),
        (shapes::qwen3_5_2b(), &format!("{one} --optim adamw_8bit")),
        (shapes::qwen3_30b_a3b(), one),
    ] {
        let model = rig.config(&shapes::shortened(shape))?;
        rig.temper.run("bench", &card.with("--model", model).and(options).and("--max-steps 1"))?;
    }

    let mut usages = Vec::new();
    for cubin in fs::read_dir(&folder)? {
        usages.extend(read(&rig.inspection.join("bin/cuobjdump"), &cubin?.path())?);
    }
    let expected = [EXPECTED, if capability < 80 { BEFORE_AMPERE } else { FROM_AMPERE }];
    let (mut most, mut missing) = (Vec::new(), Vec::new());
    for start in expected.into_iter().flat_map(str::split_whitespace) {
        match usages.iter().filter(|it| it.kernel.starts_with(start)).map(|it| it.registers).max() {
            Some(registers) => most.push(format!("{start} {registers}")),
            None => missing.push(start),
        }
    }
    let spilling: Vec<_> = usages.iter().filter(|it| it.stack_bytes > 0).collect();
    verdict.check(
        spilling.is_empty() && missing.is_empty(),
        format!(
            "sm_{capability}: {} kernels compile; spilling: {spilling:?}; missing: {missing:?}; most registers: {}",
            usages.len(),
            most.join(", ")
        ),
    );
    Ok(())
}

fn read(cuobjdump: &Path, cubin: &Path) -> Result<Vec<Usage>> {
    let report = process::run(Command::new(cuobjdump).arg("--dump-resource-usage").arg(cubin))?.stdout;
    let usages = parse(&report).unwrap_or_default();
    ensure!(!usages.is_empty(), "unexpected report on {}: {report}", cubin.display());
    Ok(usages)
}

fn parse(report: &str) -> Option<Vec<Usage>> {
    let usage = |text: &str| {
        let number = |name| text.split_whitespace().find_map(|word| word.strip_prefix(name)?.parse().ok());
        Some(Usage {
            kernel: text.split_once(':')?.0.into(),
            registers: number("REG:")?,
            stack_bytes: number("STACK:")?,
        })
    };
    report.split(" Function ").skip(1).map(usage).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_kernel_of_a_module() {
        let report = "Resource usage:\n Common:\n  GLOBAL:0\n Function rope:\n  REG:33 STACK:0 SHARED:1024 LOCAL:0\n \
                      Function attend:\n  REG:255 STACK:56 SHARED:0 LOCAL:0";
        let usages = parse(report).unwrap();
        assert_eq!(usages[1..], [Usage { kernel: "attend".into(), registers: 255, stack_bytes: 56 }]);
        assert_eq!(parse(" Function rope:\n  REG:33"), None);
    }
}
