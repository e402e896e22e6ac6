use std::ops::Range;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::IntegerRows;
use crate::cpu::gemm::{Job, Right, Term, run};
use crate::cpu::matrix::Matrix;
use crate::cpu::output::Block;
use crate::rows::{NibbleSource, RowSource};
use crate::simd::{IntegerSet, Isa};

/// Rounding to bf16 leaves about this much of a value, as a root mean square.
const BF16_ERROR: f64 = 1.6e-3;

struct Packed {
    width: usize,
    codes: Vec<u8>,
    levels: [f32; 16],
    scales: Vec<f32>,
}

impl Packed {
    fn random(rng: &mut StdRng, [rows, width]: [usize; 2]) -> Self {
        Self {
            width,
            codes: (0..rows * width / 2).map(|_| rng.random()).collect(),
            levels: std::array::from_fn(|code| ((code as f32 - 7.0) / 8.0).powi(3)),
            scales: (0..rows * width / 64).map(|_| rng.random_range(0.01..0.1)).collect(),
        }
    }

    fn value(&self, row: usize, column: usize) -> f32 {
        let at = row * self.width + column;
        self.levels[usize::from(self.codes[at / 2] >> (4 - at % 2 * 4) & 15)] * self.scales[at / 64]
    }
}

impl RowSource for Packed {
    fn read(&self, _: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        for (row, out) in rows.zip(out.chunks_mut(stride)) {
            columns.clone().zip(out).for_each(|(column, out)| *out = self.value(row, column));
        }
    }

    fn nibbles(&self) -> Option<&dyn NibbleSource> {
        Some(self)
    }
}

impl NibbleSource for Packed {
    fn width(&self) -> usize {
        self.width
    }

    fn codes(&self) -> &[u8] {
        &self.codes
    }

    fn levels(&self) -> &[f32; 16] {
        &self.levels
    }

    fn scales(&self, _: Isa, first: usize, step: usize, out: &mut [f32]) {
        (0..).zip(out).for_each(|(index, out)| *out = self.scales[first + index * step]);
    }
}

/// The product, which every set that the processor has must give to the bit.
fn product(left: &[f32], right: Right<'_>, [depth, columns]: [usize; 2]) -> Vec<f32> {
    let mut results = Isa::available().into_iter().filter_map(|isa| {
        let rows = IntegerRows::new(isa, IntegerSet::of(isa)?, Matrix::new(left, depth));
        let mut out = vec![0.0; rows.rows * columns];
        run(isa, vec![Job::new(Block::replacing(&mut out, columns), vec![Term::of_integers(&rows, right)])]);
        Some((isa, out))
    });
    let (_, first) = results.next().unwrap();
    for (isa, other) in results {
        let is_same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
        assert!(first.iter().zip(&other).all(is_same), "{isa}: {depth} by {columns}");
    }
    first
}

/// The worst row's distance from the product in f64, over that row's length.
fn error(found: &[f32], left: &[f32], depth: usize, right: impl Fn(usize, usize) -> f32) -> f64 {
    let row_error = |(left, found): (&[f32], &[f32])| {
        let exact =
            |column| (0..depth).map(|at| f64::from(left[at]) * f64::from(right(at, column))).sum::<f64>();
        let pairs = (0..found.len()).map(|column| (exact(column), f64::from(found[column])));
        let (error, size) =
            pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b) * (a - b), size + a * a));
        f64::sqrt(error / size)
    };
    let rows = left.chunks(depth).zip(found.chunks(found.len() / (left.len() / depth)));
    rows.map(row_error).max_by(f64::total_cmp).unwrap()
}

/// Rows of very different sizes. Every third has a value a thousand times the others, as real activations do.
fn activations(rng: &mut StdRng, rows: usize, depth: usize) -> Vec<f32> {
    let mut values = Vec::new();
    for row in 0..rows {
        let (size, outlier) = (10f32.powi(rng.random_range(-22..22)), rng.random_range(0..depth));
        let boost = |at| if row % 3 == 0 && at == outlier { 1000.0 } else { 1.0 };
        values.extend((0..depth).map(|at| rng.random_range(-1.0..1f32) * size * boost(at)));
    }
    values
}

#[test]
fn products_are_nearer_than_bf16_and_the_same_in_any_batch() {
    let mut rng = StdRng::seed_from_u64(22);
    for [outputs, inputs] in [[63, 64], [65, 960], [130, 1024], [49, 1088], [64, 2112]] {
        let weight = Packed::random(&mut rng, [outputs, inputs]);
        let (x, dy) = (activations(&mut rng, 37, inputs), activations(&mut rng, 37, outputs));
        let forward =
            |rows: usize| product(&x[..rows * inputs], Right::Transposed(&weight), [inputs, outputs]);
        let backward = |rows: usize| product(&dy[..rows * outputs], Right::Plain(&weight), [outputs, inputs]);
        let (y, dx) = (forward(37), backward(37));
        let errors = [
            error(&y, &x, inputs, |at, column| weight.value(column, at)),
            error(&dx, &dy, outputs, |at, column| weight.value(at, column)),
        ];
        assert!(errors.iter().all(|error| *error < BF16_ERROR), "{outputs}x{inputs}: {errors:?}");
        for rows in [1, 2, 7, 32] {
            assert!(
                forward(rows) == y[..rows * outputs] && backward(rows) == dx[..rows * inputs],
                "{rows} rows"
            );
        }
    }
}

#[test]
fn an_adapter_s_narrow_factor_is_as_near() {
    let mut rng = StdRng::seed_from_u64(23);
    for [rank, inputs] in [[8, 1], [16, 65], [17, 1025], [40, 127]] {
        let a: Vec<f32> = (0..rank * inputs).map(|_| rng.random_range(-1e-6..1e-6)).collect();
        let x = activations(&mut rng, 7, inputs);
        let found = product(&x, Right::Transposed(&Matrix::new(&a, inputs)), [inputs, rank]);
        assert!(
            error(&found, &x, inputs, |at, column| a[column * inputs + at]) < BF16_ERROR,
            "{rank}x{inputs}"
        );
    }
}

#[test]
fn the_largest_sum_does_not_overflow_and_a_nan_is_not_lost() {
    let mut weight = Packed::random(&mut StdRng::seed_from_u64(0), [1, 1024]);
    weight.codes.fill(0xff);
    weight.scales.fill(3.0);
    let found = |x: [f32; 1024]| product(&x, Right::Transposed(&weight), [1024, 1])[0];
    assert!((found([2.0; 1024]) / 6144.0 - 1.0).abs() < 1e-3);
    let alone = |value| std::array::from_fn(|at| if at == 5 { value } else { 0.0 });
    assert!((found(alone(-2.0)) / -6.0 - 1.0).abs() < 1e-3);
    assert_eq!(found([0.0; 1024]), 0.0);
    assert!(found(alone(f32::NAN)).is_nan() && !found(alone(f32::INFINITY)).is_finite());
}
