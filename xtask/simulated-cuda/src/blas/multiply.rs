//! The product itself, on the CPU.

use std::ops::Range;

use half::{bf16, f16};

use super::problem::{Matrix, Problem};
use crate::Fault;
use crate::global::{Global, POISON};
use crate::order::Use;
use crate::ptx::Type;
use crate::settings::SETTINGS;
use crate::wide::wide;

/// The rows and columns of D that the inner loop holds.
const ROWS: usize = 16;
const COLUMNS: usize = 4;

/// One call's operands.
pub struct Product {
    pub problem: Problem,
    /// Of A, B, C and D.
    pub addresses: [u64; 4],
    pub workspace: Use,
    pub alpha: f32,
    pub beta: f32,
    /// The parts of the depth that are summed apart. If there are several, each is rounded to D's type.
    pub parts: Vec<Range<usize>>,
}

fn read(global: &mut Global, address: u64, matrix: Matrix) -> Vec<f32> {
    let bytes = global.bytes(address, matrix.bytes()).expect("the caller checked");
    match matrix.kind {
        Type::F16 => bytes.as_chunks().0.iter().map(|it| f16::from_le_bytes(*it).into()).collect(),
        Type::Bf16 => bytes.as_chunks().0.iter().map(|it| bf16::from_le_bytes(*it).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect(),
    }
}

/// Panels of `N` lines each, with the depth running along a panel. `steps` lead to the next line, and along it.
fn pack<const N: usize>(values: &[f32], lines: usize, depth: usize, steps: [usize; 2]) -> Vec<[f32; N]> {
    let mut panels = vec![[0.0; N]; lines.div_ceil(N) * depth];
    for (first, panel) in (0..lines).step_by(N).zip(panels.chunks_mut(depth)) {
        for (along, row) in panel.iter_mut().enumerate() {
            for (line, value) in (first..lines).zip(row) {
                *value = values[line * steps[0] + along * steps[1]];
            }
        }
    }
    panels
}

#[inline(always)]
fn tile(a: &[[f32; ROWS]], b: &[[f32; COLUMNS]]) -> [[f32; ROWS]; COLUMNS] {
    let mut sums = [[0.0; ROWS]; COLUMNS];
    for (a, b) in a.iter().zip(b) {
        for column in 0..COLUMNS {
            for row in 0..ROWS {
                sums[column][row] += a[row] * b[column];
            }
        }
    }
    sums
}

impl Product {
    /// Returns what it has used, once all of that is known to lie inside its buffers.
    pub fn run(&self, global: &mut Global) -> Result<Vec<Use>, Fault> {
        let Self { problem: Problem { matrices, bias, .. }, addresses, beta, .. } = self;
        let operands = (0..4).filter(|index| *index != 2 || *beta != 0.0);
        let operands = operands.map(|index| Use::new(addresses[index], matrices[index].bytes(), index == 3));
        let bias = bias.map(|bias| Use::new(bias, Matrix { columns: 1, ..matrices[3] }.bytes(), false));
        let workspace = Some(self.workspace.clone()).filter(|workspace| workspace.count() > 0);
        let uses: Vec<_> = operands.chain(bias).chain(workspace.clone()).collect();
        if let Some(stray) = uses.iter().find(|it| !global.holds(it.range.start, it.count())) {
            return Err(format!("cublasLtMatmul: {:x?} leaves its buffer", stray.range));
        }
        if SETTINGS.runs_kernels() {
            if let Some(bytes) = workspace.and_then(|it| global.bytes(it.range.start, it.count())) {
                bytes.fill(POISON);
            }
            self.multiply(global);
        }
        Ok(uses)
    }

    fn multiply(&self, global: &mut Global) {
        let Problem { matrices: [a, b, c, d], transposed, depth, bias } = self.problem;
        let steps = |matrix: Matrix, along_columns| {
            if along_columns { [matrix.leading, 1] } else { [1, matrix.leading] }
        };
        let left = pack(&read(global, self.addresses[0], a), d.rows, depth, steps(a, transposed[0]));
        let right = pack(&read(global, self.addresses[1], b), d.columns, depth, steps(b, !transposed[1]));
        let before = (self.beta != 0.0).then(|| read(global, self.addresses[2], c));
        let bias = bias.map(|bias| read(global, bias, Matrix { columns: 1, ..d }));

        let (output, size) =
            (global.bytes(self.addresses[3], d.bytes()).expect("the caller checked"), d.element_bytes());
        let narrow = |sum: f32| d.kind.float(d.kind.round(sum.into())) as f32;
        for (first_row, left) in (0..).step_by(ROWS).zip(left.chunks(depth)) {
            for (first_column, right) in (0..).step_by(COLUMNS).zip(right.chunks(depth)) {
                let parts = self.parts.iter().map(|part| {
                    wide(
                        #[inline(always)]
                        || tile(&left[part.clone()], &right[part.clone()]),
                    )
                });
                let sums = parts.reduce(|one, other| {
                    std::array::from_fn(|j| std::array::from_fn(|i| narrow(one[j][i]) + narrow(other[j][i])))
                });
                for (column, sums) in (first_column..d.columns).zip(sums.unwrap_or_default()) {
                    for (row, sum) in (first_row..d.rows).zip(sums) {
                        let added =
                            before.as_ref().map_or(0.0, |it| self.beta * it[column * c.leading + row]);
                        let value = self.alpha * sum + added + bias.as_ref().map_or(0.0, |bias| bias[row]);
                        let bytes = d.kind.round(value.into()).to_le_bytes();
                        output[(column * d.leading + row) * size..][..size].copy_from_slice(&bytes[..size]);
                    }
                }
            }
        }
    }
}
