//! The descriptors, and which of their combinations make a product.

use super::sys::*;
use crate::ptx::Type;

/// A status, and its reason, which the real library only logs.
pub type Refusal = (i32, &'static str);

pub fn valid(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    holds.then_some(()).ok_or((CUBLAS_STATUS_INVALID_VALUE, otherwise))
}

pub fn supported(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    holds.then_some(()).ok_or((CUBLAS_STATUS_NOT_SUPPORTED, otherwise))
}

pub struct Description {
    pub compute_type: i32,
    pub scale_type: i32,
    pub operations: [u32; 2],
    pub epilogue: u32,
    pub bias: u64,
    /// -1 for the output's.
    pub bias_type: i32,
}

impl Description {
    pub fn new(compute_type: i32, scale_type: i32) -> Self {
        let (operations, epilogue) = ([CUBLAS_OP_N; 2], CUBLASLT_EPILOGUE_DEFAULT);
        Self { compute_type, scale_type, operations, epilogue, bias: 0, bias_type: -1 }
    }
}

pub struct Layout {
    pub data_type: i32,
    pub rows: u64,
    pub columns: u64,
    pub leading: i64,
}

pub struct Preference {
    pub workspace_bytes: u64,
    pub reductions: u32,
    /// What the caller promises of the addresses of A, B, C and D.
    pub alignments: [u32; 4],
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub kind: Type,
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
}

impl Matrix {
    fn new(layout: &Layout) -> Result<Self, Refusal> {
        let kind = match layout.data_type {
            CUDA_R_32F => Type::F32,
            CUDA_R_16F => Type::F16,
            CUDA_R_16BF => Type::Bf16,
            _ => return Err((CUBLAS_STATUS_NOT_SUPPORTED, "a matrix's type is not f32, f16 or bf16")),
        };
        let leading = u64::try_from(layout.leading).unwrap_or(0);
        valid(leading >= layout.rows.max(1), "a leading dimension is less than the rows")?;
        supported(leading.max(layout.columns) <= i32::MAX as u64, "a dimension needs more than 31 bits")?;
        Ok(Self {
            kind,
            rows: layout.rows as usize,
            columns: layout.columns as usize,
            leading: leading as usize,
        })
    }

    pub fn element_bytes(&self) -> usize {
        self.kind.bits() as usize / 8
    }

    /// From its first element to the end of its last.
    pub fn bytes(&self) -> usize {
        ((self.columns - 1) * self.leading + self.rows) * self.element_bytes()
    }
}

/// `D = alpha · op(A) · op(B) + beta · C + bias`.
#[derive(Clone, Copy)]
pub struct Problem {
    /// A, B, C and D.
    pub matrices: [Matrix; 4],
    pub transposed: [bool; 2],
    pub depth: usize,
    /// The address of a value of D's type for each of D's rows.
    pub bias: Option<u64>,
}

impl Problem {
    pub fn new(description: &Description, layouts: [&Layout; 4], capability: usize) -> Result<Self, Refusal> {
        let [a, b, c, d] = layouts.map(Matrix::new);
        let matrices @ [a, b, c, d] = [a?, b?, c?, d?];
        let Description { compute_type, scale_type, operations, epilogue, bias, bias_type } = *description;
        valid(operations.iter().all(|it| [CUBLAS_OP_N, CUBLAS_OP_T].contains(it)), "an unknown operation")?;
        let transposed = operations.map(|operation| operation == CUBLAS_OP_T);
        let shape =
            |it: Matrix, transposed| if transposed { (it.columns, it.rows) } else { (it.rows, it.columns) };
        let ((rows, depth), (inner, columns)) = (shape(a, transposed[0]), shape(b, transposed[1]));
        let agree = depth == inner && [c, d].iter().all(|it| (it.rows, it.columns) == (rows, columns));
        valid(agree, "the shapes do not agree")?;
        valid(rows.min(columns).min(depth) > 0, "a matrix is empty")?;

        supported(
            (compute_type, scale_type) == (CUBLAS_COMPUTE_32F, CUDA_R_32F),
            "sums and scales must be f32",
        )?;
        let types_agree = a.kind == b.kind && c.kind == d.kind && [a.kind, Type::F32].contains(&d.kind);
        supported(types_agree, "no product has these types")?;
        supported(a.kind != Type::Bf16 || capability >= 80, "bf16 needs sm_80")?;
        supported(
            [CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS].contains(&epilogue),
            "an unknown epilogue",
        )?;
        let bias = (epilogue == CUBLASLT_EPILOGUE_BIAS).then_some(bias);
        supported(
            bias.is_none() || [-1, layouts[3].data_type].contains(&bias_type),
            "the bias is not of D's type",
        )?;
        Ok(Self { matrices, transposed, depth, bias })
    }
}
