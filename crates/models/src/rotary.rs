//! A model's rotary tables. Layers that turn their heads alike share one.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use burn::tensor::backend::Backend;
use kernels::{Rotary, Span, Spans};

use crate::description::AttentionConfig;

#[derive(Debug)]
struct Table<B: Backend> {
    frequencies: Vec<f32>,
    gain: f32,
    /// As in [`Rope::long`](crate::description::Rope::long). The rows for long sequences follow the others.
    long: Option<(usize, Vec<f32>)>,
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
        let long = attention.rope.as_ref().and_then(|rope| rope.long.clone());
        let found = self
            .0
            .iter()
            .position(|own| (&own.frequencies, own.gain, &own.long) == (&frequencies, gain, &long));
        found.unwrap_or_else(|| {
            self.0.push(Table { frequencies, gain, long, known: Mutex::default() });
            self.0.len() - 1
        })
    }

    pub fn forget(&self) {
        self.0.iter().for_each(|table| *table.known.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }

    /// Each table's rows for a batch.
    pub fn at(&self, spans: &Spans, device: &B::Device) -> Vec<Rotary<B>> {
        self.0.iter().map(|table| table.at(spans, device)).collect()
    }
}

impl<B: Backend> Table<B> {
    fn at(&self, spans: &Spans, device: &B::Device) -> Rotary<B> {
        let mut rows = spans.positions();
        if let Some((context, _)) = self.long {
            // A prefix has one set of keys, so all that share it go by the longest of them.
            let start =
                |span: &Span| if span.prefix.is_empty() { span.keys.start } else { span.prefix.start };
            let is_long = |span: &&Span| span.history() + span.queries.len() > context;
            let long: BTreeSet<_> = spans.as_slice().iter().filter(is_long).map(start).collect();
            for span in spans.as_slice().iter().filter(|span| long.contains(&start(span))) {
                rows[span.queries.clone()].iter_mut().for_each(|row| *row += context as u32);
            }
        }
        let needed = rows.iter().max().map_or(0, |last| *last as usize + 1);
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|known| known.rows() < needed);
        let first = |count: usize, frequencies: &[f32]| {
            Rotary::new(&Vec::from_iter(0..count as u32), frequencies, device)
        };
        let count = needed.next_power_of_two().max(256);
        let make = || match &self.long {
            Some((context, long)) if count > *context => {
                first(*context, &self.frequencies).followed_by(first(count - context, long))
            }
            _ => first(count, &self.frequencies),
        };
        known.get_or_insert_with(|| make().scaled(self.gain)).at(&rows)
    }
}
