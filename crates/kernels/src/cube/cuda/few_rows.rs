//! A projection of a few rows in two launches, with its adapters and biases, straight from NF4.

use burn_cubecl::CubeRuntime;
use cubecl::server::Handle;

use super::{Argument, Card, Field, Grid};
use crate::cube::matrix::{Matrix, note_operand};
use crate::cube::switches::enabled;
use crate::cube::{Gpu, timed};
use crate::{Projection, Weight};

const MOST_ROWS: usize = 64;
const THREADS: usize = 256;

/// The weights that share a scale.
const BLOCK: usize = 64;

/// Where an NF4 matrix lies on a card.
#[derive(Debug, Clone, Copy)]
pub struct Nf4Buffers<'a> {
    /// bitsandbytes' bytes.
    pub codes: &'a Handle,
    /// The 16 levels, the 256 levels of nested scales, and then the scales.
    pub floats: &'a Handle,
    /// Each block's scale code, and the scales' offset, under double quantisation.
    pub nested: Option<(&'a Handle, f32)>,
}

/// The output and the adapters' reduced input, unless the kernels do not take this projection.
pub(in crate::cube) fn forward<R: CubeRuntime>(
    x: &Matrix<R>,
    projection: &Projection<Gpu<R>>,
) -> Option<(Matrix<R>, Option<Matrix<R>>)> {
    let (tokens, inputs, ranks) = (x.rows(), projection.inputs(), projection.total_rank());
    let card = Card::of(x)
        .filter(|_| tokens <= MOST_ROWS && inputs.is_multiple_of(BLOCK) && enabled("nf4_matvec"))?;
    // Every block reads all of `x`, so many tokens want few blocks, as long as those fill the card.
    let fills = |strips: &usize| {
        8 * strips < tokens && 4 * projection.outputs() >= 3 * 16 * strips * card.processors()
    };
    let strips = [4, 2].into_iter().find(fills).unwrap_or(1);

    let (mut parts, mut blocks, mut first_rank) = (Vec::new(), 0, 0);
    for placed in projection.placed() {
        let Weight::Packed(packed) = &placed.part.weight else { return None };
        let (Nf4Buffers { codes, floats, nested }, adapter) = (packed.nf4_buffers()?, placed.part.low_rank);
        if adapter.is_some_and(|adapter| adapter.dropout.is_some()) {
            return None;
        }
        let (offset, rank, scale) = adapter.map_or((0, 0, 0.0), |it| (it.offset, it.rank, it.scale));
        let bias = placed.part.bias.clone().map(Matrix::new);
        let buffers =
            [Some(codes), nested.map(|(codes, _)| codes), Some(floats), bias.as_ref().map(|it| &it.0.handle)];
        parts.extend(buffers.map(|buffer| Field::Pointer(buffer.map(|it| it.clone().binding()))));
        let numbers = [blocks, placed.columns.start, placed.columns.len(), offset, first_rank, rank]
            .map(|it| it as u32);
        let offset = nested.map_or(0.0, |(_, offset)| offset);
        parts.extend([offset.to_bits()].into_iter().chain(numbers).chain([scale.to_bits()]).map(Field::Word));
        blocks += placed.columns.len().div_ceil(16 * strips);
        first_rank += rank;
    }

    let _span = timed!(x.client(), "nf4_matvec");
    note_operand(projection.outputs() * inputs / BLOCK * (BLOCK / 2 + 1) / 4, burn::tensor::DType::U32);
    let (x, padded) = (x.clone().into_dense(), tokens.next_power_of_two().max(8));
    let constants = [("PARTS", projection.parts.len()), ("TOKENS", padded), ("STRIPS", strips)];
    let module = card.module("few_rows", &[include_str!("few_rows.cu")], &constants);
    let (output, reduced) = (x.empty_rows(projection.outputs()), (ranks > 0).then(|| x.empty_rows(ranks)));
    let flat = projection.factors.clone().filter(|_| ranks > 0).map(Matrix::new);
    let factors = |values| Argument::from(flat.as_ref().map(|flat| flat.pointer_using(values)));
    if let Some(reduced) = &reduced {
        let grid = Grid { blocks: [ranks, tokens.div_ceil(8), 1], threads: THREADS, shared_bytes: THREADS };
        let parts = Argument::Structure(parts.clone());
        let arguments = vec![
            x.pointer(),
            factors(ranks * inputs),
            parts,
            reduced.pointer(),
            tokens.into(),
            inputs.into(),
        ];
        // SAFETY: the projection checked its adapters against their buffer, and `reduced` was made for their ranks.
        unsafe { module.launch("few_rows_down", grid, arguments) };
    }
    let up: usize =
        projection.placed().filter_map(|placed| placed.adapter).map(|adapter| adapter.b.len()).sum();
    let shared_bytes = (16 + 256 + THREADS / 32 * padded * 20) * size_of::<f32>();
    let mut arguments = vec![x.pointer(), reduced.as_ref().map(Matrix::pointer).into(), factors(up)];
    arguments.extend([Argument::Structure(parts), output.pointer()]);
    arguments.extend([tokens, inputs, ranks, projection.outputs()].map(Argument::from));
    // SAFETY: the parts describe their own weights, and the kernel clamps rows and tokens to them.
    unsafe {
        module.launch("few_rows", Grid { blocks: [blocks, 1, 1], threads: THREADS, shared_bytes }, arguments)
    };
    Some((output, reduced))
}
