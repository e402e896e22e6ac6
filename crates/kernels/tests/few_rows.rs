//! Generation has kernels of its own. A row must get the same bits from them as it gets in a large batch.

use burn::tensor::{DType, Tensor};
use kernels::cpu::Isa;
use kernels::{Cpu, Heads, Kernels, LowRank, Part, Projection, Span, Spans, Weight, floats, to_floats};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

fn random<const D: usize>(rng: &mut StdRng, shape: [usize; D], dtype: DType) -> Tensor<Cpu, D> {
    let values = (0..shape.iter().product::<usize>()).map(|_| rng.random_range(-1.0..1.0)).collect();
    floats(values, shape, dtype, &Default::default())
}

fn on_every_set(mut check: impl FnMut(DType, String)) {
    for isa in Isa::available() {
        isa.choose();
        [DType::F32, DType::BF16, DType::F16]
            .into_iter()
            .for_each(|dtype| check(dtype, format!("{isa} {dtype:?}")));
    }
}

#[test]
fn a_row_s_projection_does_not_depend_on_the_other_rows() {
    let rng = &mut StdRng::seed_from_u64(0);
    on_every_set(|dtype, name| {
        for ([outputs, inputs], rank) in
            [([1, 1], 1), ([63, 33], 3), ([129, 95], 16), ([200, 64], 17), ([17, 2081], 2), ([96, 2112], 4)]
        {
            let adapted = Part::new(
                Weight::Dense(random(rng, [outputs, inputs], dtype)),
                Some(random(rng, [outputs], DType::F32)),
            )
            .with_low_rank(Some(LowRank::new(0, rank, 0.3)));
            let plain = Part::new(Weight::Dense(random(rng, [5, inputs], dtype)), None);
            let projection = Projection::new(
                vec![adapted, plain],
                Some(random(rng, [rank * (inputs + outputs)], DType::F32)),
            );
            let x = random(rng, [33, inputs], dtype);
            let whole = Cpu::project(x.clone(), &projection).output;
            for rows in [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 32] {
                let last = |tensor: &Tensor<Cpu, 2>| tensor.clone().narrow(0, 33 - rows, rows);
                let found = to_floats(Cpu::project(last(&x), &projection).output);
                assert!(found == to_floats(last(&whole)), "{name}: {rows} rows by {outputs}x{inputs}");
            }
        }
    });
}

#[test]
fn a_new_token_attends_as_it_does_inside_its_whole_sequence() {
    let rng = &mut StdRng::seed_from_u64(0);
    let (prompts, answers) = ([0, 1, 64, 131], [2, 3, 15, 16, 17, 63, 64, 65, 2, 2, 2, 130]);
    on_every_set(|dtype, name| {
        for heads in [Heads::new(6, 2, 64), Heads::new(1, 1, 128).within(Some(20)), Heads::new(25, 1, 6)] {
            let (mut spans, mut end) = (Vec::new(), 0);
            let mut take = |count: usize| {
                end += count;
                end - count..end
            };
            for prompt in prompts.map(|length| if heads.group() < 25 { length } else { length % 4 }) {
                let prefix = take(prompt);
                spans.extend((prompt > 0).then(|| Span::new(prefix.clone())));
                spans.extend(answers.map(|answer| Span::new(take(answer)).after(prefix.clone())));
            }
            // A span of one token would take the kernel under test.
            let longer: Vec<_> = spans.iter().filter(|span| span.queries.len() > 1).collect();
            let last_rows: Vec<u32> = longer.iter().map(|span| span.queries.end as u32 - 1).collect();
            let newest = |(row, span): (usize, &&Span)| {
                Span::cached(row..row + 1, span.keys.clone()).after(span.prefix.clone())
            };
            let newest = Spans::new(longer.iter().enumerate().map(newest).collect());

            let qkv = random(rng, [end, heads.width()], dtype);
            let cache = qkv.clone().narrow(1, heads.query_width(), 2 * heads.key_width());
            let last =
                |tensor: Tensor<Cpu, 2>| tensor.select(0, kernels::indices(&last_rows, &Default::default()));
            let whole = Cpu::attend(qkv.clone(), None, heads, &Spans::new(spans.clone()));
            let found = Cpu::attend(last(qkv), Some(&cache), heads, &newest);
            assert!(to_floats(found.output) == to_floats(last(whole.output)), "{name}: {heads:?}");
            assert!(to_floats(found.log_sum_exp) == to_floats(last(whole.log_sum_exp)), "{name}: {heads:?}");
        }
    });
}
