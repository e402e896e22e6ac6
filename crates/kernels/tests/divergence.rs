//! The divergence between two models' predictions: against TRL's, and every instruction set against the reference.

use burn::tensor::{DType, Tensor};
use kernels::cpu::Isa;
use kernels::{Cpu, Divergence, Divergences, Kernels, Logits, Weight, floats, reference, to_floats};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

fn flat(values: &Value) -> Vec<f32> {
    match values {
        Value::Array(items) => items.iter().flat_map(flat).collect(),
        number => vec![number.as_f64().unwrap() as f32],
    }
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    let size = expected.iter().fold(0.1f32, |largest, value| largest.max(value.abs()));
    assert_eq!(found.len(), expected.len(), "{case}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance * size, "{found}, expected {expected}: {case}");
    }
}

fn results(found: Divergences<Cpu>) -> [Vec<f32>; 3] {
    let [d_hidden, d_logits] =
        [found.d_hidden, found.d_logits].map(|it| it.map(to_floats).unwrap_or_default());
    [to_floats(found.values), d_hidden, d_logits]
}

#[test]
fn each_divergence_and_its_gradient_match_trl() {
    let stored: Value = serde_json::from_str(include_str!("divergence.json")).unwrap();
    let matrix = |name: String| -> Tensor<Cpu, 2> {
        let (values, rows) = (flat(&stored[&name]), stored[&name].as_array().unwrap().len());
        let shape = [rows, values.len() / rows];
        floats(values, shape, DType::F32, &Default::default())
    };
    let [student, teacher] = ["student", "teacher"].map(|side| Logits {
        hidden: matrix(format!("{side}_hidden")),
        head: Weight::Dense(matrix(format!("{side}_head"))),
        cap: None,
    });
    let cases = stored["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 5);
    for case in cases {
        let divergence =
            Divergence { beta: flat(&case["beta"])[0], temperature: flat(&case["temperature"])[0] };
        for kernel in [Cpu::divergence, reference::divergence] {
            let [values, d_hidden, _] = results(kernel(&student, &teacher, divergence, Some(&[])));
            assert_close(&values, &flat(&case["values"]), 2e-6, &format!("{divergence:?}"));
            assert_close(&d_hidden, &flat(&case["gradient"]), 2e-6, &format!("{divergence:?}"));
        }
    }
}

/// The same numbers in `dtype`, which holds them exactly, and in f32. An even vocabulary has a soft cap.
fn random(generator: &mut StdRng, [rows, vocabulary, width]: [usize; 3], dtype: DType) -> [Logits<Cpu>; 2] {
    let mut values =
        |count| Vec::from_iter((0..count).map(|_| generator.random_range(-64..64) as f32 / 64.0));
    let (hidden, head) = (values(rows * width), values(vocabulary * width));
    [dtype, DType::F32].map(|dtype| Logits {
        hidden: floats(hidden.clone(), [rows, width], dtype, &Default::default()),
        head: Weight::Dense(floats(head.clone(), [vocabulary, width], dtype, &Default::default())),
        cap: (vocabulary % 2 == 0).then_some(3.0),
    })
}

#[test]
fn every_instruction_set_matches_the_reference_at_the_edges() {
    // One row, a vector's and a tile's edges, a head with more padding on either side, and two chunks of rows.
    let shapes = [(1, [2, 2]), (7, [15, 15]), (33, [64, 70]), (5, [2100, 2049]), (1025, [17, 17])];
    let mut generator = StdRng::seed_from_u64(0);
    for isa in Isa::available() {
        isa.choose();
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 1e-2)] {
            for (rows, [own, other]) in shapes {
                let [student, exact_student] = random(&mut generator, [rows, own, 33], dtype);
                let [teacher, exact_teacher] = random(&mut generator, [rows, other, 16], dtype);
                for (beta, temperature) in [(0.0, 1.0), (1.0, 0.7), (0.3, 2.0)] {
                    let (divergence, tokens) = (Divergence { beta, temperature }, [own as u32 - 1, 0]);
                    let found = results(Cpu::divergence(&student, &teacher, divergence, Some(&tokens)));
                    let expected =
                        reference::divergence(&exact_student, &exact_teacher, divergence, Some(&tokens));
                    let case = format!("{isa}, {dtype:?}, {rows} of {own}, {divergence:?}");
                    for (found, expected) in found.iter().zip(results(expected)) {
                        assert_close(found, &expected, tolerance, &case);
                    }
                    let [alone, none, _] = results(Cpu::divergence(&student, &teacher, divergence, None));
                    assert!(alone == found[0] && none.is_empty(), "{case}");
                }
            }
        }
    }
}

#[test]
fn distributions_that_are_far_apart_or_the_same_stay_finite() {
    let side = |sign: f32| Logits::<Cpu> {
        hidden: floats(vec![sign], [1, 1], DType::F32, &Default::default()),
        head: Weight::Dense(floats(vec![300.0, -300.0], [2, 1], DType::F32, &Default::default())),
        cap: None,
    };
    for kernel in [Cpu::divergence, reference::divergence] {
        for (beta, apart) in [(0.0, 600.0), (1.0, 600.0), (0.5, 2f32.ln())] {
            for (teacher, expected) in [(-1.0, apart), (1.0, 0.0)] {
                let divergence = Divergence { beta, temperature: 1.0 };
                let [values, d_hidden, _] =
                    results(kernel(&side(1.0), &side(teacher), divergence, Some(&[])));
                assert!((values[0] - expected).abs() < 1e-4 && d_hidden[0].is_finite(), "{beta}: {values:?}");
            }
        }
    }
}
