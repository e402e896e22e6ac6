//! A decoding pass as a CUDA graph. Between tokens only its inputs and attention's lists change.

use std::collections::VecDeque;

use burn_cubecl::CubeRuntime;
use cubecl::server::Handle;
use cuda_runtime::Recording;

use super::Card;
use crate::cube::copy::copy_rows;
use crate::cube::lists::{List, list, lists_in_use, words};
use crate::cube::matrix::Matrix;
use crate::cube::pool;
use crate::cube::switches::{REPLAY, enabled};
use crate::cube::{Gpu, uploaded};
use crate::replay::DecodingPass;

/// A batch's size is recorded at this pass, since recording costs as much as a few.
const RECORDED_PASS: usize = 3;

/// Each holds a pass's buffers.
const MOST_KEPT: usize = 8;

/// What must be the same for the launches to be.
#[derive(Debug, PartialEq)]
struct Key {
    shapes: Vec<[usize; 2]>,
    cache_rows: usize,
    /// Of the adapter's buffer. A recording holds that, so no other can take its place.
    factors: Option<u64>,
}

#[derive(Debug)]
enum State {
    /// The passes so far, and the lists that they read.
    Counting(usize, Vec<List>),
    Recorded(Box<Recorded>),
    /// The pass talks to the host.
    Refused,
}

#[derive(Debug)]
struct Recorded {
    recording: Recording,
    inputs: Vec<Handle>,
    lists: Vec<(List, Handle)>,
    output: Handle,
    columns: usize,
}

/// The last to be used comes last.
#[derive(Debug, Default)]
pub(crate) struct Recordings(VecDeque<(Key, State)>);

impl Recordings {
    pub fn run<R: CubeRuntime>(
        &mut self,
        pass: &DecodingPass<Gpu<R>>,
        run: &mut dyn FnMut() -> Matrix<R>,
    ) -> Matrix<R> {
        let tables = pass.rotary.iter().map(|rotary| &rotary.table);
        let inputs: Vec<_> = [pass.embedded].into_iter().chain(tables).cloned().map(Matrix::new).collect();
        let (x, spans) = (&inputs[0], pass.spans);
        let is_taken = spans.is_decoding() && inputs.iter().all(Matrix::is_dense) && enabled(REPLAY);
        // A profile times each kernel by itself.
        let Some(card) = Card::of(x).filter(|_| is_taken && !tracing::enabled!(tracing::Level::TRACE)) else {
            return run();
        };
        assert!(
            spans.as_slice().iter().all(|span| span.keys.end <= pass.cache_rows),
            "a span's keys are missing"
        );
        let key = Key {
            shapes: inputs.iter().map(|input| [input.rows(), input.columns()]).collect(),
            cache_rows: pass.cache_rows,
            factors: pass.factors.map(|flat| card.stream().address(&Matrix::new(flat.clone()).0.handle)),
        };
        let known = self.0.iter().position(|(own, _)| *own == key).and_then(|index| self.0.remove(index));
        let (state, output) = match known.map_or(State::Counting(0, Vec::new()), |(_, state)| state) {
            State::Refused => (State::Refused, run()),
            State::Counting(passes, _) if passes + 1 < RECORDED_PASS => {
                let output = run();
                (State::Counting(passes + 1, lists_in_use()), output)
            }
            State::Counting(_, kinds) => {
                let lists = kinds.into_iter().map(|kind| (kind, list(x, spans, kind).0.handle)).collect();
                let (output, recording) =
                    pool::privately(&x.0, || card.stream().record(|| run().into_dense()));
                // Replays rewrite these lists.
                uploaded::forget_lists();
                let (inputs, columns) =
                    (inputs.iter().map(|it| it.0.handle.clone()).collect(), output.columns());
                let state = recording.map_or(State::Refused, |recording| {
                    let output = output.0.handle.clone();
                    State::Recorded(Box::new(Recorded { recording, inputs, lists, output, columns }))
                });
                (state, output.copied())
            }
            State::Recorded(recorded) => {
                for (input, target) in inputs.iter().zip(&recorded.inputs) {
                    let target = input.over(target.clone(), [input.rows(), input.columns()], input.dtype());
                    copy_rows((input, 0), (&target, 0), input.rows(), 1.0);
                }
                for (kind, target) in &recorded.lists {
                    card.stream().write(target, bytemuck::cast_slice(&words(spans, *kind)));
                }
                // SAFETY: the lists name only the spans' rows, which lie in a cache of the recorded size.
                unsafe { recorded.recording.replay() };
                let output = x.over(recorded.output.clone(), [x.rows(), recorded.columns], x.dtype());
                (State::Recorded(recorded), output.copied())
            }
        };
        self.0.drain(..self.0.len().saturating_sub(MOST_KEPT - 1));
        self.0.push_back((key, state));
        output
    }
}
