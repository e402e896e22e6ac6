//! Whole products, spread over threads.
//!
//! A task owns a block of the result and sums it in a fixed order, so results do not depend on
//! the number of threads or on their timing.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::integers::{self, FewRows, IntegerPanels, IntegerRows};
use super::nibbles::Blocks;
use super::tile::TILE_ROWS;
use super::{Left, Panels, Right, Stream, StreamBuffer, Write, multiply};
use crate::Dropout;
use crate::cpu::matrix::mask_block;
use crate::cpu::output::Block;
use crate::rows::pieces;
use crate::simd::Isa;

/// A task's width: one AVX-512 tile, and one block of NF4.
const TASK_COLUMNS: usize = 64;
/// This many rows or fewer take the right operand as a [`Stream`].
const MOST_STREAMED_ROWS: usize = 32;
/// Fewer rows than this do not pay for decoding the right operand again.
const LEAST_TASK_ROWS: usize = 96;
/// Tasks side by side read the same rows of the left operand. This many stay in the last-level
/// cache, and their partial sums fit beside the panels.
const MOST_TASK_ROWS: usize = 600;
/// Rows that are summed over all terms and written out together, from the first-level cache.
const STRIP_ROWS: usize = 4 * TILE_ROWS;
/// Deeper operands are cut into pieces of this many words.
const PIECE_WORDS: usize = integers::PIECE;
/// The depth packed at one time: 272 KiB, and room for an adapter beside a full piece.
const PASS_WORDS: usize = PIECE_WORDS + 64;

#[derive(Clone, Copy)]
enum Operand<'a> {
    Floats(&'a Left<'a>),
    /// These come only with instruction sets whose word is one value.
    Integers(&'a IntegerRows),
}

impl Operand<'_> {
    /// Its rows, its depth in the words of panels of floats, and its depth in values.
    fn shape(self) -> [usize; 3] {
        match self {
            Self::Floats(left) => [left.words().rows, left.words().depth, left.values],
            Self::Integers(left) => [left.rows, left.values, left.values],
        }
    }
}

/// `left·right`, with an optional mask on the result.
pub(crate) struct Term<'a> {
    left: Operand<'a>,
    right: Right<'a>,
    mask: Option<Dropout>,
}

impl<'a> Term<'a> {
    pub fn new(left: &'a Left<'a>, right: Right<'a>) -> Self {
        Self { left: Operand::Floats(left), right, mask: None }
    }

    pub fn of_integers(left: &'a IntegerRows, right: Right<'a>) -> Self {
        Self { left: Operand::Integers(left), right, mask: None }
    }

    pub fn masked(self, mask: Option<Dropout>) -> Self {
        assert!(matches!(self.left, Operand::Floats(_)), "only a product of floats takes a mask");
        Self { mask, ..self }
    }
}

/// `out = scale·Σ terms + bias`. The first term has no mask.
pub(crate) struct Job<'a> {
    out: Block<'a>,
    sum: Sum<'a>,
}

struct Sum<'a> {
    terms: Vec<Term<'a>>,
    scale: f32,
    bias: Option<&'a [f32]>,
}

impl<'a> Job<'a> {
    pub fn new(out: Block<'a>, terms: Vec<Term<'a>>) -> Self {
        assert!(terms[0].mask.is_none() && terms.iter().all(|term| term.left.shape()[0] == out.rows()));
        Self { out, sum: Sum { terms, scale: 1.0, bias: None } }
    }

    pub fn scaled(mut self, scale: f32) -> Self {
        self.sum.scale = scale;
        self
    }

    pub fn with_bias(mut self, bias: Option<&'a [f32]>) -> Self {
        self.sum.bias = bias;
        self
    }
}

/// Runs independent jobs together.
pub(crate) fn run(isa: Isa, jobs: Vec<Job<'_>>) {
    let (blocks, sums): (Vec<_>, Vec<_>) = jobs.into_iter().map(|job| (job.out, job.sum)).unzip();
    let bands = blocks.iter().map(|block| block.columns().div_ceil(TASK_COLUMNS)).sum();
    let cuts = row_cuts(bands, rayon::current_num_threads());
    let mut tasks = Vec::new();
    for (mut block, sum) in blocks.into_iter().zip(&sums) {
        let rows = block.rows();
        let cuts = cuts.max(rows.div_ceil(MOST_TASK_ROWS));
        let height = rows.div_ceil(cuts).max(LEAST_TASK_ROWS).next_multiple_of(TILE_ROWS);
        for row in (0..rows).step_by(height) {
            let mut band = block.take_rows(height);
            for column in (0..band.columns()).step_by(TASK_COLUMNS) {
                tasks.push(Task { sum, row, column, out: band.take_columns(TASK_COLUMNS) });
            }
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|task| {
        SCRATCH.with_borrow_mut(|scratch| {
            if task.out.rows() <= MOST_STREAMED_ROWS {
                task.stream(isa, scratch)
            } else {
                task.run(isa, scratch)
            }
        })
    });
}

/// Into how many pieces to cut the rows so that `bands` of columns keep all threads busy to the end.
fn row_cuts(bands: usize, threads: usize) -> usize {
    let is_even = |cuts: &usize| (bands * cuts).next_multiple_of(threads) * 15 <= bands * cuts * 16;
    (1..threads).find(is_even).unwrap_or(threads)
}

#[derive(Default)]
struct Scratch {
    /// For each piece of a pass.
    panels: Vec<(Panels, IntegerPanels)>,
    /// Where panels of integers are decoded first.
    staged: Panels,
    few_rows: FewRows,
    sums: Vec<f32>,
    /// One term's share of `sums`.
    addend: Vec<f32>,
    stream: StreamBuffer,
}

thread_local! {
    // Never borrowed twice: a task does not call back into rayon.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

struct Task<'a> {
    sum: &'a Sum<'a>,
    row: usize,
    column: usize,
    out: Block<'a>,
}

/// A term, and a range of its depth in words.
type Piece<'a> = (&'a Term<'a>, Range<usize>);

impl<'a> Task<'a> {
    /// The terms in groups whose panels fit the cache together.
    fn passes(&self) -> Vec<Vec<Piece<'a>>> {
        let (mut passes, mut room) = (Vec::<Vec<Piece<'a>>>::new(), 0);
        for term in &self.sum.terms {
            let [_, depth, _] = term.left.shape();
            for start in (0..depth).step_by(PIECE_WORDS) {
                let words = start..depth.min(start + PIECE_WORDS);
                if words.len() > room {
                    passes.push(Vec::new());
                    room = PASS_WORDS;
                }
                room -= words.len();
                passes.last_mut().expect("the first piece opened a pass").push((term, words));
            }
        }
        passes
    }

    fn run(mut self, isa: Isa, Scratch { panels, staged, sums, addend: masked, .. }: &mut Scratch) {
        let (rows, width, per_word) = (self.out.rows(), self.out.columns(), isa.word_values());
        let columns = self.column..self.column + width;
        let passes = self.passes();
        // Only partial sums that must outlive a pass need a place for every row.
        let row_stride = if passes.len() > 1 { TASK_COLUMNS } else { 0 };
        sums.resize(sums.len().max(rows * row_stride + STRIP_ROWS * TASK_COLUMNS), 0.0);
        masked.resize(masked.len().max(STRIP_ROWS * TASK_COLUMNS), 0.0);

        for (pass, pieces) in passes.iter().enumerate() {
            panels.resize_with(panels.len().max(pieces.len()), Default::default);
            for ((term, words), (floats, integers)) in pieces.iter().zip(panels.iter_mut()) {
                let depth = words.start * per_word..term.left.shape()[2].min(words.end * per_word);
                match term.left {
                    Operand::Floats(_) => floats.pack(isa, term.right, depth, columns.clone()),
                    Operand::Integers(left) => {
                        integers.pack(isa, (left, term.right), [depth, columns.clone()], staged)
                    }
                }
            }
            for first in (0..rows).step_by(STRIP_ROWS) {
                let strip = self.row + first..self.row + rows.min(first + STRIP_ROWS);
                let sums = &mut sums[first * row_stride..][..strip.len() * TASK_COLUMNS];
                if pass + 1 == passes.len() {
                    self.out.prefetch_rows(STRIP_ROWS);
                }
                for (piece, ((term, words), (panels, integers))) in
                    pieces.iter().zip(panels.iter()).enumerate()
                {
                    let left = match term.left {
                        Operand::Floats(left) => left.words().block(strip.clone(), words.clone()),
                        Operand::Integers(left) => {
                            integers.multiply(
                                left,
                                strip.clone(),
                                words.start / PIECE_WORDS,
                                sums,
                                pass + piece > 0,
                            );
                            continue;
                        }
                    };
                    if let Some(mask) = &term.mask {
                        multiply(isa, left, panels, width, masked, TASK_COLUMNS, Write::Replace);
                        mask_block(isa, mask, strip.clone(), columns.clone(), masked, TASK_COLUMNS);
                        isa.add(sums, masked);
                    } else {
                        let write = if pass + piece == 0 { Write::Replace } else { Write::Add };
                        multiply(isa, left, panels, width, sums, TASK_COLUMNS, write);
                    }
                }
                if pass + 1 == passes.len() {
                    self.finish_strip(isa, sums, columns.clone());
                }
            }
        }
    }

    /// The same sums in the same order, for a few rows.
    fn stream(mut self, isa: Isa, Scratch { panels, staged, few_rows, sums, addend, stream }: &mut Scratch) {
        let (rows, columns) =
            (self.row..self.row + self.out.rows(), self.column..self.column + self.out.columns());
        let [sums, addend] = [sums, addend].map(|buffer| {
            buffer.resize(buffer.len().max(rows.len() * TASK_COLUMNS), 0.0);
            &mut buffer[..rows.len() * TASK_COLUMNS]
        });
        for (index, term) in self.sum.terms.iter().enumerate() {
            let [.., depth] = term.left.shape();
            let left = match (term.left, Blocks::of_columns(isa, term.right, &(0..depth))) {
                (Operand::Floats(left), _) => left.words().rows(rows.clone()),
                (Operand::Integers(left), Some(weight)) => {
                    few_rows.multiply((left, &weight), [rows.clone(), columns.clone()], sums, index > 0);
                    continue;
                }
                (Operand::Integers(left), None) => {
                    panels.resize_with(panels.len().max(1), Default::default);
                    for (first, piece) in pieces(&(0..depth), PIECE_WORDS) {
                        panels[0].1.pack(isa, (left, term.right), [piece, columns.clone()], staged);
                        panels[0].1.multiply(
                            left,
                            rows.clone(),
                            first / PIECE_WORDS,
                            sums,
                            index + first > 0,
                        );
                    }
                    continue;
                }
            };
            let mut right = Stream::new(isa, term.right, depth, columns.clone(), stream);
            for (first, piece) in pieces(&(0..depth), PIECE_WORDS * isa.word_values()) {
                if index + first == 0 {
                    right.multiply(left, piece, sums, TASK_COLUMNS, Write::Replace);
                    continue;
                }
                right.multiply(left, piece, addend, TASK_COLUMNS, Write::Replace);
                if let Some(mask) = &term.mask {
                    mask_block(isa, mask, rows.clone(), columns.clone(), addend, TASK_COLUMNS);
                }
                isa.add(sums, addend);
            }
        }
        self.finish_strip(isa, sums, columns);
    }

    fn finish_strip(&mut self, isa: Isa, sums: &mut [f32], columns: Range<usize>) {
        if self.sum.scale != 1.0 {
            isa.scale(sums, self.sum.scale);
        }
        if let Some(bias) = self.sum.bias {
            sums.chunks_mut(TASK_COLUMNS).for_each(|row| isa.add(row, &bias[columns.clone()]));
        }
        self.out.push_rows(isa, sums, sums.len() / TASK_COLUMNS, TASK_COLUMNS);
    }
}
