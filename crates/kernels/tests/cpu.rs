//! Every instruction set that this processor has, against the reference.

use burn::tensor::DType;
use kernels::cpu::Isa;
use kernels::{Cpu, check};

/// The suite's own tolerances allow for GPUs. These are at most ten times the errors that x86-64's sets have.
fn tolerance(kernel: &str, dtype: DType) -> f32 {
    match (kernel, dtype) {
        ("cache_keys", _) => 0.0,
        ("adamw" | "adamw_8bit" | "sum_of_squares", _) => 1e-6,
        ("log_probs", DType::BF16) => 3e-3,
        ("log_probs", _) => 4e-6,
        (_, DType::BF16) => 1.5e-2,
        (_, DType::F16) => 2e-3,
        _ if ["project", "attend", "replay", "delta_net"]
            .iter()
            .any(|long_sum| kernel.starts_with(long_sum)) =>
        {
            3e-6
        }
        _ if kernel.starts_with("rms_norm") => 2e-6,
        _ => 8e-7,
    }
}

fn assert_all_sets_pass(dtype: DType) {
    for isa in Isa::available() {
        isa.choose();
        let outcomes = check::kernels::<Cpu>(&Default::default(), dtype);
        let failed: Vec<_> =
            outcomes.iter().filter(|outcome| outcome.error > tolerance(outcome.kernel, dtype)).collect();
        assert!(outcomes.len() > 100 && failed.is_empty(), "{isa}: {failed:#?}");
    }
}

#[test]
fn f32_kernels_match_the_reference() {
    assert_all_sets_pass(DType::F32);
}

#[test]
fn bf16_kernels_match_the_reference() {
    assert_all_sets_pass(DType::BF16);
}

#[test]
fn f16_kernels_match_the_reference() {
    assert_all_sets_pass(DType::F16);
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let errors = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let outcomes = pool.install(|| check::kernels::<Cpu>(&Default::default(), DType::BF16));
        outcomes.into_iter().map(|outcome| outcome.error).collect::<Vec<_>>()
    };
    assert_eq!(errors(1), errors(5));
}
