//! A model's rotary tables. Layers that turn their heads alike share one.

use std::sync::{Mutex, PoisonError};

use burn::tensor::backend::Backend;
use kernels::Rotary;

use crate::description::AttentionConfig;

#[derive(Debug)]
struct Table<B: Backend> {
    frequencies: Vec<f32>,
    gain: f32,
    /// The rows of every position so far, which grow when a batch goes beyond them.
    known: Mutex<Option<Rotary<B>>>,
}

#[derive(Debug)]
pub(crate) struct RotaryTables<B: Backend>(Vec<Table<B>>);

impl<B: Backend> RotaryTables<B> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// The index of the table for `attention`, which is added if it is new.
    pub fn index_for(&mut self, attention: &AttentionConfig) -> usize {
        let size = attention.heads.size;
        let (frequencies, mut gain) = match &attention.rope {
            Some(rope) => (rope.frequencies.clone(), rope.gain),
            None => (vec![0.0; size / 2], 1.0),
        };
        // The kernels divide scores by √size. The table lengthens queries and keys to make up any other scale.
        if let Some(scale) = attention.scale {
            assert_eq!(2 * frequencies.len(), size, "a scale of its own needs whole heads to turn");
            gain *= (scale * (size as f32).sqrt()).sqrt();
        }
        let found = self.0.iter().position(|own| own.frequencies == frequencies && own.gain == gain);
        found.unwrap_or_else(|| {
            self.0.push(Table { frequencies, gain, known: Mutex::default() });
            self.0.len() - 1
        })
    }

    pub fn forget(&self) {
        self.0.iter().for_each(|table| *table.known.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }

    /// Each table's rows for `positions`.
    pub fn at(&self, positions: &[u32], device: &B::Device) -> Vec<Rotary<B>> {
        let needed = positions.iter().max().map_or(0, |last| last + 1);
        let rows = |table: &Table<B>| {
            let mut known = table.known.lock().unwrap_or_else(PoisonError::into_inner);
            known.take_if(|known| known.rows() < needed as usize);
            let make = || {
                let all: Vec<u32> = (0..needed.next_power_of_two().max(256)).collect();
                Rotary::new(&all, &table.frequencies, device).scaled(table.gain)
            };
            known.get_or_insert_with(make).at(positions)
        };
        self.0.iter().map(rows).collect()
    }
}
