//! AdamW at a real run's settings, against its formula in f64.

use burn::tensor::{DType, Tensor};
use kernels::cpu::Isa;
use kernels::{AdamW, Cpu, Kernels, Moments, floats, reference, to_floats};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

type Flat = Tensor<Cpu, 1>;

const COUNT: usize = 1300;
const RATE: f64 = 2e-4;

/// The largest error of a parameter after 20 steps, as a share of one step's size.
fn error(update: fn(&mut Flat, &mut Flat, &mut Moments<Cpu>, &AdamW)) -> f64 {
    let flat = |values| floats(values, [COUNT], DType::F32, &Default::default());
    let zeros = || flat(vec![0.0; COUNT]);
    // They start at zero, as `B` does, so that their own rounding hides nothing.
    let (mut parameters, mut moments) = (zeros(), Moments { first: zeros(), second: zeros() });
    let (mut rng, mut exact) = (StdRng::seed_from_u64(0), vec![[0f64; 3]; COUNT]);
    for step in 1..=20 {
        // From 1 down to 1e-12, on both sides of epsilon.
        let gradient = |index| rng.random_range(-1.0..1f32) * 0.1f32.powi(index % 13);
        let gradients: Vec<f32> = (0..COUNT as i32).map(gradient).collect();
        for ([parameter, first, second], gradient) in exact.iter_mut().zip(&gradients) {
            let gradient = 0.7 * f64::from(*gradient);
            *first = 0.9 * *first + 0.1 * gradient;
            *second = 0.999 * *second + 0.001 * gradient * gradient;
            let (first, second) = (*first / (1.0 - 0.9f64.powi(step)), *second / (1.0 - 0.999f64.powi(step)));
            *parameter -= RATE * (0.1 * *parameter + first / (second.sqrt() + 1e-8));
        }
        let mut settings = AdamW::new(step as u64, RATE);
        (settings.weight_decay, settings.gradient_scale) = (0.1, 0.7);
        update(&mut parameters, &mut flat(gradients), &mut moments, &settings);
    }
    let errors =
        to_floats(parameters).into_iter().zip(exact).map(|(found, [exact, ..])| f64::from(found) - exact);
    errors.map(|error| error.abs() / RATE).max_by(f64::total_cmp).unwrap()
}

#[test]
fn the_kernel_and_the_reference_follow_the_formula() {
    let mut errors = vec![error(reference::adamw)];
    for isa in Isa::available() {
        isa.choose();
        errors.push(error(Cpu::adamw));
    }
    assert!(errors.iter().all(|error| *error < 2e-5), "{errors:?}");
}
