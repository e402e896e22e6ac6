//! Generation: what the layers remember of tokens already read, and the pass that extends it.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::{Bytes, DType, Tensor, TensorData};
use kernels::{DecodingPass, DeltaState, Kernels, Replays, Span, Spans, indices};
use lora::Adapter;

use crate::description::MixerConfig;
use crate::layers::{Derived, LayerCache, Stream};
use crate::{Model, Tokens};

/// Rows of keys and values, one for each token, in every layer. The caller shares the rows out
/// among sequences, through each batch's [`Span::cached`](kernels::Span::cached).
///
/// A recurrent layer keeps one state for each sequence instead, which stands for its rows so far. So
/// a sequence goes on only from its last row, and a prefix is a whole sequence of an earlier pass.
/// Its adapter must not change, unless [`switch_adapter`](Self::switch_adapter) is told.
#[derive(Debug)]
pub struct Cache<B: Kernels> {
    layers: Vec<LayerCache<B>>,
    rows: usize,
    window_rows: usize,
    /// The rows that each slot of the recurrent states stands for. A free slot has none.
    slots: Vec<Range<usize>>,
    /// What is worked out once for each adapter, and the one in use.
    derived: BTreeMap<usize, Derived<B>>,
    adapter: usize,
    replays: Replays,
}

impl<B: Kernels> Cache<B> {
    /// Says that the sequences in `rows` have ended, so that their recurrent states can be reused.
    pub fn release(&mut self, rows: &Range<usize>) {
        self.slots
            .iter_mut()
            .filter(|own| own.start < rows.end && rows.start < own.end)
            .for_each(|own| *own = 0..0);
    }

    /// Says which adapter the next passes have, by any numbering. Each sequence keeps to one.
    pub fn switch_adapter(&mut self, number: usize) {
        self.adapter = number;
    }

    /// Each span's slot, with the state that the span goes on from.
    fn prepare(&mut self, spans: &[Span]) -> Vec<usize> {
        if !self.layers.iter().any(|layer| matches!(layer, LayerCache::State(_) | LayerCache::Recent(_))) {
            return Vec::new();
        }
        let past = |span: &Span| span.keys.start..span.keys.end - span.queries.len();
        spans.iter().for_each(|span| self.release(&(past(span).end..span.keys.end)));
        let find = |rows: Range<usize>| {
            let slot = || {
                self.slots
                    .iter()
                    .position(|own| *own == rows)
                    .expect("a state ends where its sequence goes on")
            };
            (!rows.is_empty()).then(slot)
        };
        let found: Vec<_> =
            spans.iter().map(|span| find(past(span)).ok_or_else(|| find(span.prefix.clone()))).collect();

        let (mut slots, mut starts) = (Vec::new(), Vec::new());
        for (span, found) in spans.iter().zip(found) {
            let slot = found.unwrap_or_else(|source| {
                let slot = self.slots.iter().position(Range::is_empty).unwrap_or(self.slots.len());
                starts.push((slot, source));
                slot
            });
            self.slots.resize(self.slots.len().max(slot + 1), 0..0);
            self.slots[slot] = span.keys.clone();
            slots.push(slot);
        }
        for layer in &mut self.layers {
            if let LayerCache::State(state) = layer {
                state.reserve(self.slots.len());
                starts.iter().for_each(|(slot, source)| state.start(*slot, *source));
            } else if let LayerCache::Recent(recent) = layer {
                starts.iter().for_each(|(slot, source)| recent.start(*slot, *source));
            }
        }
        slots
    }
}

/// Zeros, with an even number of columns. On the CPU their pages take no memory until they are written.
fn unused_rows<B: Kernels>(shape: [usize; 2], dtype: DType, device: &B::Device) -> Tensor<B, 2> {
    if TypeId::of::<B>() != TypeId::of::<kernels::Cpu>() {
        return Tensor::zeros(shape, (device, dtype));
    }
    // burn's own zeros are copied once, to align them, which touches every page.
    let words = vec![0u32; shape[0] * shape[1] * dtype.size() / size_of::<u32>()];
    Tensor::from_data(TensorData::from_bytes(Bytes::from_elems(words), shape, dtype), (device, dtype))
}

impl<B: Kernels> Model<B> {
    /// An empty cache with room for `rows` tokens.
    pub fn cache(&self, rows: usize) -> Cache<B> {
        self.cache_with_windows(rows, rows)
    }

    /// The same, with `window_rows` in the layers that have a window: see [`Tokens::with_window_starts`].
    pub fn cache_with_windows(&self, rows: usize, window_rows: usize) -> Cache<B> {
        let (device, dtype) = (self.device(), self.dtype());
        let layers = self.config.decoder.iter().map(|layer| match &layer.mixer {
            MixerConfig::Attention(attention) if attention.cached() == 0 => LayerCache::Borrowed,
            MixerConfig::Attention(attention) => {
                let rows = if attention.heads.window.is_some() { window_rows } else { rows };
                LayerCache::Keys(unused_rows([rows, attention.cached()], dtype, &device))
            }
            MixerConfig::Convolution(_) => LayerCache::Recent(Default::default()),
            MixerConfig::Delta(delta) => LayerCache::State(DeltaState::new(delta.heads, 1, &device)),
        });
        Cache {
            layers: layers.collect(),
            rows,
            window_rows,
            slots: Vec::new(),
            derived: BTreeMap::new(),
            adapter: 0,
            replays: Replays::default(),
        }
    }

    /// The memory that each token takes in a cache: in the layers that see all tokens, and in those with a window.
    pub fn cache_bytes_per_token(&self) -> [usize; 2] {
        let windowed: usize = self.config.windowed().map(|own| own.cached()).sum();
        [self.config.footprint().cached - windowed, windowed].map(|values| values * self.dtype().size())
    }

    /// Makes room for `tokens` in the layers that have a window, and returns their spans there.
    fn slide_windows(&self, tokens: &Tokens, cache: &mut Cache<B>) -> Spans {
        let Some(window) = self.config.window() else { return tokens.spans.clone() };
        let (spans, moves) = match &tokens.window_starts[..] {
            [] => (tokens.spans.clone(), Vec::new()),
            starts => window.place(&tokens.spans, starts),
        };
        let is_inside = spans.as_slice().iter().all(|span| span.keys.end <= cache.window_rows);
        assert!(is_inside, "a span lies outside the windows' cache");
        for (rows, start) in moves {
            let sources = indices::<B>(&Vec::from_iter(rows.start as u32..rows.end as u32), &self.device());
            for (layer, own) in self.config.decoder.iter().zip(&mut cache.layers) {
                if let (LayerCache::Keys(keys), Some(_)) =
                    (own, layer.mixer.attention().and_then(|own| own.heads.window))
                {
                    let (kept, width) = (keys.clone().select(0, sources.clone()), keys.dims()[1]);
                    keys.inplace(|keys| keys.slice_assign([start..start + rows.len(), 0..width], kept));
                }
            }
        }
        spans
    }

    /// The memory that each sequence and each shared prefix takes in a cache, until it is released.
    pub fn cache_bytes_per_sequence(&self) -> usize {
        let bytes = self.config.decoder.iter().map(|layer| match &layer.mixer {
            MixerConfig::Attention(_) => 0,
            MixerConfig::Delta(delta) => delta.heads.state_bytes(),
            MixerConfig::Convolution(own) => {
                (own.taps.shape[2] - 1) * own.input.dims[0] * self.dtype().size()
            }
        });
        bytes.sum()
    }

    /// Reads `tokens` into `cache`, and returns the f32 logits of what follows each span's last token, and then each
    /// row that `tokens` is [predicting](Tokens::predicting) from.
    pub fn next_logits(
        &self,
        tokens: &Tokens,
        adapter: Option<&Adapter<B>>,
        cache: &mut Cache<B>,
    ) -> Tensor<B, 2> {
        let spans = tokens.spans.as_slice();
        assert!(spans.iter().all(|span| span.keys.end <= cache.rows), "a span lies outside the cache");
        let (slots, mut pass) = (cache.prepare(spans), self.pass(tokens, adapter, None));
        let window_spans = self.slide_windows(tokens, cache);
        let is_alike = window_spans == tokens.spans
            && (cache.window_rows == cache.rows || self.config.window().is_none());
        pass.derived = cache.derived.entry(cache.adapter).or_insert(pass.derived).clone();
        let last_rows = spans.iter().map(|span| span.queries.end as u32 - 1);
        let read_rows: Vec<u32> = last_rows.chain(tokens.rows.iter().copied()).collect();
        let (embedded, Cache { layers, replays, rows, .. }) = (self.embed(tokens, adapter).sum(), cache);
        self.embed_for_layers(tokens, &Stream::new(embedded.clone()), &pass);
        let decoding = DecodingPass {
            embedded: &embedded,
            rotary: &pass.rotary,
            spans: &tokens.spans,
            cache_rows: *rows,
            factors: adapter.map(Adapter::factors),
        };
        let mut run = || {
            let mix = |index: usize, stream| {
                let layer = &self.layers[index];
                layer.mixer_cached(
                    stream,
                    &pass,
                    &mut layers[layer.lender().unwrap_or(index)],
                    (&slots, &window_spans),
                )
            };
            self.hidden_at(&read_rows, Stream::new(embedded.clone()), &pass, mix)
        };
        // A replay follows one set of spans. It would follow neither recurrent states, which move between slots and
        // buffers, nor these other inputs from the host.
        let mut gains = self.config.decoder.iter().filter_map(|layer| layer.mixer.attention()?.query_gain);
        let has_inputs =
            self.config.layer_embeddings.is_some() || gains.any(|own| own.bears_on(&tokens.spans));
        let is_replayable = is_alike && slots.is_empty() && tokens.rows.is_empty() && !has_inputs;
        let hidden = if is_replayable { B::replayed(replays, &decoding, &mut run) } else { run() };
        self.logits(hidden, &pass)
    }
}
