//! A batch's spans as the kernels' `Piece`s, `Chunk`s and `Chain`s, in one list of words.

use std::ops::Range;

use crate::spans::runs;
use crate::{Span, Spans};

/// The tokens that the rule takes at once.
pub(super) const CHUNK: usize = 64;
/// The tokens that a warp convolves. Its gradient reads [`PAST`] more on each side.
const PIECE: usize = 32;
/// The earlier tokens that the convolution sees.
pub(super) const PAST: usize = 3;

/// Tokens that follow one another, of which only the last has any other follower.
struct Chain {
    rows: Range<usize>,
    /// A `Piece`'s `history`, for the first token.
    history: [usize; PAST],
    /// The chains that go on from its end.
    children: Range<usize>,
}

impl Chain {
    fn history(&self, row: usize) -> [usize; PAST] {
        let offset = row - self.rows.start;
        std::array::from_fn(|tap| {
            self.history.get(offset + tap).copied().unwrap_or_else(|| row + tap + 1 - PAST)
        })
    }

    fn cut(&self, longest: usize) -> impl Iterator<Item = Range<usize>> {
        self.rows.clone().step_by(longest).map(move |first| first..self.rows.end.min(first + longest))
    }
}

/// Where some structs start among the words, and how many they are.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Section {
    pub start: usize,
    pub count: usize,
}

#[derive(Default)]
pub(super) struct Lists {
    pub words: Vec<u32>,
    /// Their readers follow them, and are not counted.
    pub pieces: Section,
    pub chunks: Section,
    /// The chains of each launch of `delta_advance`. Those of one launch do not depend on one another.
    pub advances: Vec<Section>,
    /// The same for `delta_retreat`.
    pub retreats: Vec<Section>,
    /// The f32 memories that pass between launches: one for each chain that continues another.
    pub memories: usize,
}

impl Lists {
    pub fn new(spans: &Spans) -> Self {
        let runs = runs(&spans.previous_rows(), usize::MAX);
        let (mut order, mut children) = (Vec::new(), vec![Vec::new(); runs.len()]);
        for (index, (_, parent)) in runs.iter().enumerate() {
            parent.map_or(&mut order, |parent| &mut children[parent]).push(index);
        }
        // Breadth first, so that each depth's chains are neighbours, and so are each chain's children.
        let roots = order.len();
        let (mut chains, mut parents) = (Vec::<Chain>::new(), vec![None; roots]);
        for place in 0..runs.len() {
            let (run, first) = (order[place], order.len());
            order.extend(&children[run]);
            parents.resize(order.len(), Some(place));
            let history =
                parents[place].map_or([0; PAST], |parent| chains[parent].history(chains[parent].rows.end));
            chains.push(Chain { rows: runs[run].0.clone(), history, children: first..order.len() });
        }

        let (mut lists, heads) = Self::of(&chains);
        lists.memories = chains.len() - roots;
        // Going forward, a memory lies in the row of the first chain that continues it.
        let rows = |chain: &Chain| chain.children.start - roots..chain.children.end - roots;
        let mut level = 0..roots;
        while !level.is_empty() {
            let advances = lists.add(level.clone().map(|place| {
                let source = parents[place]
                    .map_or(0..0, |parent| rows(&chains[parent]).start..rows(&chains[parent]).start + 1);
                link(heads[place], source, rows(&chains[place]).next())
            }));
            let retreats = lists.add(
                level.clone().map(|place| link(heads[place], rows(&chains[place]), place.checked_sub(roots))),
            );
            lists.advances.push(advances);
            lists.retreats.insert(0, retreats);
            level = level.end..chains[level.end - 1].children.end;
        }
        lists
    }

    /// Each span is one chain, which starts and ends in its slot of the state.
    pub fn cached(spans: &Spans, slots: &[usize]) -> Self {
        let chain = |(span, slot): (&Span, &usize)| Chain {
            rows: span.queries.clone(),
            history: std::array::from_fn(|row| 1 + spans.tokens() + slot * PAST + row),
            children: 0..0,
        };
        let (mut lists, heads) = Self::of(&spans.as_slice().iter().zip(slots).map(chain).collect::<Vec<_>>());
        let chains = heads.into_iter().zip(slots).map(|(head, &slot)| link(head, slot..slot + 1, Some(slot)));
        lists.advances = vec![lists.add(chains)];
        lists
    }

    /// The pieces and the chunks, and each chain's first row, length and first chunk.
    fn of(chains: &[Chain]) -> (Self, Vec<[usize; 3]>) {
        let (mut pieces, mut readers, mut chunks, mut heads) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let count: usize = chains.iter().map(|chain| chain.rows.len().div_ceil(PIECE)).sum();
        for chain in chains {
            for rows in chain.cut(PIECE) {
                let ([a, b, c], first) = (chain.history(rows.start), count + readers.len());
                add_readers(&mut readers, chains, chain, rows.end, 1);
                pieces.push([rows.start, rows.len(), a, b, c, first, count + readers.len()]);
            }
            heads.push([chain.rows.start, chain.rows.len(), chunks.len()]);
            chunks.extend(chain.cut(CHUNK).map(|rows| [rows.start, rows.len()]));
        }
        let mut lists = Self::default();
        lists.pieces = lists.add(pieces);
        lists.add(readers);
        lists.chunks = lists.add(chunks);
        (lists, heads)
    }

    fn add<const WORDS: usize>(&mut self, structs: impl IntoIterator<Item = [usize; WORDS]>) -> Section {
        let start = self.words.len();
        self.words.extend(structs.into_iter().flatten().map(|word| word as u32));
        Section { start, count: (self.words.len() - start) / WORDS }
    }
}

/// A `Chain` as the kernels have it.
fn link([first, count, chunk]: [usize; 3], sources: Range<usize>, target: Option<usize>) -> [usize; 6] {
    [first, count, chunk, sources.start, sources.end, target.map_or(0, |row| row + 1)]
}

/// Adds `row` of `chain`, or past its end each child's first row, and then their followers, as far as the
/// convolution sees.
fn add_readers(readers: &mut Vec<[usize; 7]>, chains: &[Chain], chain: &Chain, row: usize, distance: usize) {
    if distance > PAST {
        return;
    }
    if row < chain.rows.end {
        let [a, b, c] = chain.history(row);
        readers.push([row, distance, a, b, c, 0, 0]);
        return add_readers(readers, chains, chain, row + 1, distance + 1);
    }
    for child in &chains[chain.children.clone()] {
        add_readers(readers, chains, child, child.rows.start, distance);
    }
}
