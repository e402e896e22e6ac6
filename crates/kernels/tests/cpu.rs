//! Every instruction set that this processor has, against the reference.

use burn::tensor::DType;
use kernels::cpu::Isa;
use kernels::{Cpu, check};

fn assert_all_sets_pass(dtype: DType) {
    for isa in Isa::available() {
        isa.choose();
        let outcomes = check::kernels::<Cpu>(&Default::default(), dtype);
        let failed: Vec<_> = outcomes.iter().filter(|outcome| !outcome.passed()).collect();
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
