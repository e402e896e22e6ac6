use std::mem::MaybeUninit;

use half::bf16;

use super::entry::*;
use super::problem::{Description, Layout, Preference, Problem};
use super::sys::*;
use crate::card::card;
use crate::driver::tests::Bench;

/// One call, with matrices of 8 by 8 in bf16 unless a test changes that.
struct Call {
    description: Description,
    layouts: [Layout; 4],
    preference: Preference,
    addresses: [u64; 4],
    beta: f32,
    workspace: (u64, usize),
    _bench: Bench,
}

fn upload(value: impl Fn(usize) -> f32) -> u64 {
    let bytes: Vec<_> = (0..512).flat_map(|index| bf16::from_f32(value(index)).to_le_bytes()).collect();
    card().global.embed(&bytes)
}

impl Call {
    fn new() -> Self {
        let _bench = Bench::new();
        let [a, b, d, workspace] = [(); 4].map(|()| upload(|_| 1.0));
        Self {
            description: Description::new(CUBLAS_COMPUTE_32F, CUDA_R_32F),
            layouts: [(); 4].map(|()| Layout { data_type: CUDA_R_16BF, rows: 8, columns: 8, leading: 8 }),
            preference: Preference { workspace_bytes: 1024, reductions: 2, alignments: [256; 4] },
            addresses: [a, b, d, d],
            beta: 0.0,
            workspace: (workspace, 1024),
            _bench,
        }
    }

    /// The first status that is not success, or else D.
    fn run(&self) -> Result<Vec<f32>, i32> {
        let check = |status| if status == CUBLAS_STATUS_SUCCESS { Ok(()) } else { Err(status) };
        let ([a, b, c, d], at) = (self.layouts.each_ref().map(Some), self.addresses);
        let (description, preference) = (Some(&self.description), Some(&self.preference));
        let (mut offer, found) = (cublasLtMatmulHeuristicResult_t::default(), &mut MaybeUninit::uninit());
        // SAFETY: one result is asked for.
        check(unsafe {
            cublasLtMatmulAlgoGetHeuristic(
                HANDLE,
                description,
                a,
                b,
                c,
                d,
                preference,
                1,
                &raw mut offer,
                found,
            )
        })?;
        let (alpha, beta, offer, (workspace, bytes)) =
            (Some(&1.0), Some(&self.beta), Some(&offer.algo), self.workspace);
        check(cublasLtMatmul(
            HANDLE,
            description,
            alpha,
            at[0],
            a,
            at[1],
            b,
            beta,
            at[2],
            c,
            at[3],
            d,
            offer,
            workspace,
            bytes,
            0,
        ))?;
        let bytes = card().global.bytes(at[3], 128).unwrap().to_vec();
        Ok(bytes.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect())
    }
}

#[test]
fn multiplies_column_major_matrices_with_gaps_a_bias_and_what_was_there() {
    for operation in [CUBLAS_OP_N, CUBLAS_OP_T] {
        let mut call = Call::new();
        // op(A) is 3 by 2, with rows (1, 2), (3, 4) and (5, 6). B's columns are (1, 0) and (10, 1).
        let (shape, a) = match operation {
            CUBLAS_OP_N => ([3, 2, 4], [1, 3, 5, 99, 2, 4, 6, 99]),
            _ => ([2, 3, 3], [1, 2, 99, 3, 4, 99, 5, 6]),
        };
        let layout = |[rows, columns, leading]: [u64; 3]| Layout {
            data_type: CUDA_R_16BF,
            rows,
            columns,
            leading: leading as i64,
        };
        call.layouts = [shape, [2, 2, 2], [3, 2, 4], [3, 2, 4]].map(layout);
        call.addresses[..2]
            .copy_from_slice(&[upload(|it| a[it % 8] as f32), upload(|it| [1.0, 0.0, 10.0, 1.0][it % 4])]);
        call.description.operations[0] = operation;
        (call.description.epilogue, call.description.bias) =
            (CUBLASLT_EPILOGUE_BIAS, upload(|row| 50.0 * row as f32));
        call.beta = 1.0;
        assert_eq!(call.run().unwrap()[..8], [2.0, 54.0, 106.0, 1.0, 13.0, 85.0, 157.0, 1.0]);
    }
}

#[test]
fn rounds_once_unless_the_preference_allows_partial_sums_in_the_output_s_type() {
    let mut call = Call::new();
    // 257 is not a bf16.
    call.addresses[0] = upload(|index| [256.0, 1.0, 0.0, 0.0, -256.0, 0.0, 0.0, 0.0][index / 8 % 8]);
    assert_eq!(call.run().unwrap()[0], 1.0);
    call.preference.reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    assert_eq!(call.run().unwrap()[0], 0.0);
}

#[test]
fn refuses_what_the_manual_does() {
    let (invalid, unsupported) = (CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_NOT_SUPPORTED);
    type Change = fn(&mut Call);
    let cases: [(Change, i32); 11] = [
        (|it| it.layouts[0].leading = 7, invalid),
        (|it| it.layouts[1].rows = 4, invalid),
        (|it| it.layouts[2].leading = 16, invalid),
        (|it| it.workspace.0 += 128, invalid),
        (|it| it.workspace.1 = 256, invalid),
        (|it| it.description.epilogue = CUBLASLT_EPILOGUE_BIAS, invalid),
        (|it| it.addresses[1] += 8, unsupported),
        (|it| it.layouts[0].data_type = CUDA_R_16F, unsupported),
        (|it| it.layouts[3].data_type = CUDA_R_32F, unsupported),
        (|it| it.description.scale_type = CUDA_R_16BF, unsupported),
        (
            |it| (it.description.epilogue, it.description.bias_type) = (CUBLASLT_EPILOGUE_BIAS, CUDA_R_16F),
            unsupported,
        ),
    ];
    for (number, (change, status)) in cases.into_iter().enumerate() {
        let mut call = Call::new();
        change(&mut call);
        assert_eq!(call.run(), Err(status), "case {number}");
    }
    let mut call = Call::new();
    (call.addresses[1], call.preference.alignments[1]) = (call.addresses[1] + 8, 8);
    assert_eq!(call.run().unwrap()[0], 8.0);
    assert!(Problem::new(&call.description, call.layouts.each_ref(), 75).is_err());
}
