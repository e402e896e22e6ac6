//! NF4 to floats, on the host.

use std::ops::Range;

use kernels::cpu::{Isa, NibbleSource, RowSource};
use rayon::prelude::*;

use crate::Nf4Matrix;
use crate::matrix::{BLOCK, LEVELS, NESTED_BLOCK, Scales};

impl Nf4Matrix {
    /// Every weight, in row-major order.
    pub fn dequantize(&self) -> Vec<f32> {
        const TASK: usize = 1024 * BLOCK;
        let (isa, mut values) = (Isa::current(), vec![0.0; self.count()]);
        values
            .par_chunks_mut(TASK)
            .enumerate()
            .for_each(|(task, out)| self.decode_run(isa, task * TASK, out));
        values
    }

    /// Decodes the weights from `start` on: whole blocks with vectors, and the ends one by one.
    fn decode_run(&self, isa: Isa, start: usize, out: &mut [f32]) {
        let (head, rest) = out.split_at_mut((start.next_multiple_of(BLOCK) - start).min(out.len()));
        let (body, tail) = rest.split_at_mut(rest.len() / BLOCK * BLOCK);
        let body_start = start + head.len();
        for (first, ends) in [(start, head), (body_start + body.len(), tail)] {
            for (index, value) in (first..).zip(ends) {
                let code = self.codes[index / 2] >> (4 - index % 2 * 4) & 15;
                *value = LEVELS[usize::from(code)] * self.scales.of_block(index / BLOCK);
            }
        }
        let scales = (body_start / BLOCK..).map(|block| self.scales.of_block(block));
        isa.expand_nibbles::<BLOCK>(&self.codes[body_start / 2..][..body.len() / 2], &LEVELS, scales, body);
    }
}

impl RowSource for Nf4Matrix {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        assert!(rows.end <= self.dims[0] && columns.end <= self.dims[1], "a block lies inside its matrix");
        // The next block is usually the same columns of the rows below.
        let ahead = rows.len() * self.dims[1];
        for (row, out) in rows.zip(out.chunks_mut(stride)) {
            let start = row * self.dims[1] + columns.start;
            isa.prefetch(&self.codes, (start + ahead) / 2..(start + ahead + columns.len()) / 2);
            self.decode_run(isa, start, &mut out[..columns.len()]);
        }
    }

    fn nibbles(&self) -> Option<&dyn NibbleSource> {
        Some(self)
    }
}

impl NibbleSource for Nf4Matrix {
    fn width(&self) -> usize {
        self.dims[1]
    }

    fn codes(&self) -> &[u8] {
        &self.codes
    }

    fn levels(&self) -> &[f32; 16] {
        &LEVELS
    }

    fn scales(&self, isa: Isa, first: usize, step: usize, mut out: &mut [f32]) {
        let (Scales::Nested { codes, levels, scales, offset }, 1) = (&self.scales, step) else {
            return (0..).zip(out).for_each(|(index, out)| *out = self.scales.of_block(first + index * step));
        };
        // The next call is usually for the blocks that follow.
        isa.prefetch(codes, first + out.len()..first + 2 * out.len());
        let mut block = first;
        while !out.is_empty() {
            let (own, rest) = out.split_at_mut(out.len().min(NESTED_BLOCK - block % NESTED_BLOCK));
            isa.expand_bytes(
                &codes[block..][..own.len()],
                levels,
                [scales[block / NESTED_BLOCK], *offset],
                own,
            );
            (block, out) = (block + own.len(), rest);
        }
    }
}
