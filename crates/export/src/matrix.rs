//! One matrix and the adapter's change to it, merged a row at a time on the way out.

use std::ops::AddAssign;
use std::sync::Arc;

use burn::tensor::{DType, TensorData};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernels::cpu::{Isa, RowSource};
use lora::Change;
use nf4_quant::{Int8Matrix, Mxfp4Matrix, Nf4Matrix};
use rayon::prelude::*;
use serde::Serialize;

use crate::arithmetic::sum;
use crate::encoding::Encoding;
use crate::feedback::{Feedback, TILE_ROWS};
use crate::{Error, Result, dither};

/// The weights in one thread's task, and the tasks whose output is held before it is written.
const TASK_WEIGHTS: usize = 1 << 15;
const TASKS_AT_ONCE: usize = 64;

/// How far the written decoder layers are from those that the adapter computes with.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Drift {
    /// The relative error of their outputs for random inputs, as a root mean square.
    pub layer_error: f64,
    /// The share of the adapter's change that rounding has left in, if it makes any. All of it is 1.
    pub change_kept: Option<f64>,
}

/// What a [`Drift`] is worked out from.
#[derive(Debug, Default)]
pub(crate) struct Sums([f64; 4]);

impl Sums {
    #[inline(always)]
    fn of_rows(written: &[f32], adapted: &[f32], frozen: &[f32]) -> Self {
        let rows = [written, adapted, frozen];
        let sums = [
            sum(rows, |[written, adapted, _]| (written - adapted) * (written - adapted)),
            sum(rows, |[_, adapted, _]| adapted * adapted),
            sum(rows, |[written, adapted, frozen]| (written - frozen) * (adapted - frozen)),
            sum(rows, |[_, adapted, frozen]| (adapted - frozen) * (adapted - frozen)),
        ];
        Self(sums.map(f64::from))
    }

    pub fn drift(&self) -> Option<Drift> {
        let [error, size, kept, change] = self.0;
        let change_kept = (change > 0.0).then(|| kept / change);
        (size > 0.0).then(|| Drift { layer_error: (error / size).sqrt(), change_kept })
    }
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }
}

/// A matrix as it is held.
pub(crate) enum Form {
    Floats(TensorData),
    Nf4(Nf4Matrix),
    Int8(Int8Matrix),
    Mxfp4(Mxfp4Matrix),
}

impl Form {
    pub fn floats(data: TensorData) -> Self {
        Self::Floats(if data.dtype == DType::F64 { data.convert::<f32>() } else { data })
    }

    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Floats(data) => [data.shape[0], data.shape[1]],
            Self::Nf4(matrix) => matrix.dims(),
            Self::Int8(matrix) => matrix.dims(),
            Self::Mxfp4(matrix) => matrix.dims(),
        }
    }

    pub fn read_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        let width = out.len();
        match self {
            Self::Nf4(matrix) => matrix.read(isa, row..row + 1, 0..width, out, width),
            Self::Int8(matrix) => matrix.read(isa, row..row + 1, 0..width, out, width),
            Self::Mxfp4(matrix) => matrix.read(isa, row..row + 1, 0..width, out, width),
            Self::Floats(data) => {
                let length = width * data.dtype.size();
                let bytes = &data.as_bytes()[row * length..][..length];
                match data.dtype {
                    DType::BF16 => bytemuck::cast_slice::<_, bf16>(bytes).convert_to_f32_slice(out),
                    DType::F16 => bytemuck::cast_slice::<_, f16>(bytes).convert_to_f32_slice(out),
                    _ => out.copy_from_slice(bytemuck::cast_slice(bytes)),
                }
            }
        }
    }
}

/// The rows to write, and each one's columns if they are not in their own order.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Order {
    pub rows: Vec<usize>,
    pub columns: Option<Vec<usize>>,
}

impl Order {
    pub fn of_rows(rows: impl IntoIterator<Item = usize>) -> Self {
        Self { rows: rows.into_iter().collect(), columns: None }
    }

    /// The chosen rows of `values`, whose rows are `width` long.
    pub fn select(&self, values: &[f32], width: usize) -> Vec<f32> {
        self.rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
    }

    /// Puts a row's columns in order.
    pub fn arrange(&self, row: &mut [f32]) {
        if let Some(columns) = &self.columns {
            let arranged: Vec<f32> = columns.iter().map(|column| row[*column]).collect();
            row.copy_from_slice(&arranged);
        }
    }

    /// Puts them back.
    fn restore(&self, row: &mut [f32]) {
        if let Some(columns) = &self.columns {
            columns.iter().zip(row.to_vec()).for_each(|(column, value)| row[*column] = value);
        }
    }
}

pub(crate) struct Matrix {
    pub name: String,
    /// As the checkpoint has it, in equal parts that lie one above another.
    pub stored: Vec<Form>,
    /// As training held it, if that differs.
    pub quantized: Option<Form>,
    pub change: Option<Arc<Change>>,
    /// Whether the change is merged into `stored` even if there is `quantized`.
    pub is_from_original: bool,
    /// Whether `stored` is floats that lie on NF4's grid, but for a fine-tune that was merged into them.
    pub holds_merge: bool,
    /// How to cancel the errors of rounding it to blocks.
    pub feedback: Option<Arc<Feedback>>,
    /// Whether NF4 takes its levels at random, in place of that.
    pub is_stochastic: bool,
}

impl Matrix {
    pub fn plain(name: &str, stored: Vec<Form>) -> Self {
        let (quantized, change, feedback) = (None, None, None);
        Self {
            name: name.into(),
            stored,
            quantized,
            change,
            is_from_original: false,
            holds_merge: false,
            is_stochastic: false,
            feedback,
        }
    }

    pub fn dims(&self) -> [usize; 2] {
        let [rows, columns] = self.stored[0].dims();
        [rows * self.stored.len(), columns]
    }

    pub fn read_stored(&self, isa: Isa, row: usize, out: &mut [f32]) {
        let height = self.stored[0].dims()[0];
        self.stored[row / height].read_row(isa, row % height, out);
    }

    /// Whether the change is merged into 16-bit floats.
    fn starts_from_halves(&self) -> bool {
        !self.starts_quantized() && matches!(&self.stored[0], Form::Floats(data) if data.dtype != DType::F32)
    }

    /// Whether it is merged into weights that were decoded.
    pub fn starts_quantized(&self) -> bool {
        self.quantized.is_some() && !self.is_from_original || !matches!(self.stored[0], Form::Floats(_))
    }

    /// Gives `sink` the merged rows in `encoding`, some at a time.
    pub fn write(
        &self,
        order: &Order,
        encoding: Encoding,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Sums> {
        self.encode(order, encoding, &mut |bytes, _| sink(bytes))
    }

    /// The values that a reader gets from those bytes, with the columns back in their own order.
    pub fn rounded(&self, order: &Order, encoding: Encoding) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(order.rows.len() * self.dims()[1]);
        self.encode(order, encoding, &mut |_, rows| {
            values.extend_from_slice(rows);
            Ok(())
        })?;
        values.chunks_mut(self.dims()[1]).for_each(|row| order.restore(row));
        Ok(values)
    }

    /// Some rows as they were before fine-tuning.
    pub fn untrained(&self, rows: &[usize]) -> Result<Vec<f32>> {
        let (width, isa) = (self.dims()[1], Isa::current());
        let on_grid = match &self.stored[..] {
            [Form::Floats(data)] if self.holds_merge && self.change.is_none() => Some(Form::Nf4(
                Nf4Matrix::quantize(data).map_err(|_| Error::NotFinite { name: self.name.clone() })?,
            )),
            _ => None,
        };
        let mut values = vec![0.0; rows.len() * width];
        values.par_chunks_mut(width).zip(rows).for_each(|(out, row)| match &on_grid {
            Some(packed) => packed.read_row(isa, *row, out),
            None => self.read_frozen(isa, *row, out),
        });
        Ok(values)
    }

    /// How far the matrix `written` is from this one.
    pub fn compare(&self, written: &Form) -> Result<Sums> {
        let (isa, [height, width]) = (Isa::current(), self.dims());
        let apply = |rows: &[usize], values: &mut [f32], _: &mut Vec<u8>| {
            rows.iter().zip(values.chunks_mut(width)).for_each(|(row, out)| written.read_row(isa, *row, out));
        };
        self.round(&Order::of_rows(0..height), Rounder { dither: None, apply: &apply }, &mut |_, _| Ok(()))
    }

    fn read_frozen(&self, isa: Isa, row: usize, out: &mut [f32]) {
        match &self.quantized {
            Some(quantized) => quantized.read_row(isa, row, out),
            None => self.read_stored(isa, row, out),
        }
    }

    fn encode(&self, order: &Order, encoding: Encoding, sink: Sink<'_>) -> Result<Sums> {
        let (isa, own) = (Isa::current(), self.feedback.as_deref());
        let arranged = own.zip(order.columns.as_ref()).map(|(own, columns)| own.arranged(columns));
        let feedback = arranged.as_ref().or(own);
        let dither = encoding.dropped_bits().filter(|_| self.starts_from_halves());
        let apply =
            |_: &[usize], rows: &mut [f32], bytes: &mut Vec<u8>| encoding.encode(isa, rows, feedback, bytes);
        self.round(order, Rounder { dither, apply: &apply }, sink)
    }

    fn round(&self, order: &Order, rounder: Rounder<'_>, sink: Sink<'_>) -> Result<Sums> {
        let (isa, mut sums) = (Isa::current(), Sums::default());
        let task_rows = TASK_WEIGHTS.div_ceil(self.dims()[1]).next_multiple_of(TILE_ROWS);
        for rows in order.rows.chunks(task_rows * TASKS_AT_ONCE) {
            let task = |rows| {
                isa.run(
                    #[inline(always)]
                    || self.round_rows(isa, rows, order, rounder),
                )
            };
            for done in rows.par_chunks(task_rows).map(task).collect::<Vec<_>>() {
                let (bytes, values, own_sums) = done?;
                sink(&bytes, &values)?;
                sums += own_sums;
            }
        }
        Ok(sums)
    }

    #[inline(always)]
    fn round_rows(
        &self,
        isa: Isa,
        rows: &[usize],
        order: &Order,
        rounder: Rounder<'_>,
    ) -> Result<(Vec<u8>, Vec<f32>, Sums)> {
        let (mut bytes, width) = (Vec::new(), self.dims()[1]);
        let mut all = [(); 3].map(|()| vec![0.0; rows.len() * width]);
        let is_finite = |row: &[f32]| sum([row], |[value]| value * 0.0) == 0.0;
        for (index, &row) in rows.iter().enumerate() {
            let [written, adapted, frozen] = all.each_mut().map(|all| &mut all[index * width..][..width]);
            self.read_frozen(isa, row, frozen);
            adapted.copy_from_slice(frozen);
            self.merge(row, adapted);
            if self.is_from_original && self.quantized.is_some() {
                self.read_stored(isa, row, written);
                self.merge(row, written);
            } else {
                written.copy_from_slice(adapted);
            }
            if !is_finite(written) {
                return Err(Error::NotFinite { name: self.name.clone() });
            }
            if let Some(bits) = rounder.dither.filter(|bits| dither::is_slight(adapted, frozen, *bits)) {
                dither::round_floats(written, row, bits);
            }
            [written, adapted, frozen].into_iter().for_each(|row| order.arrange(row));
        }
        let [mut written, adapted, frozen] = all;
        (rounder.apply)(rows, &mut written, &mut bytes);
        if !is_finite(&written) {
            return Err(Error::Overflow { name: self.name.clone() });
        }
        let sums = Sums::of_rows(&written, &adapted, &frozen);
        Ok((bytes, written, sums))
    }

    #[inline(always)]
    fn merge(&self, index: usize, row: &mut [f32]) {
        if let Some(change) = &self.change {
            change.merge_row(index, row);
        }
    }
}

/// Takes the bytes of some rows, and the values that a reader will get from them.
type Sink<'a> = &'a mut dyn FnMut(&[u8], &[f32]) -> Result<()>;

/// Takes some rows' numbers and values, adds their bytes, and leaves the values that a reader will get.
type RoundRows<'a> = dyn Fn(&[usize], &mut [f32], &mut Vec<u8>) + Sync + 'a;

#[derive(Clone, Copy)]
struct Rounder<'a> {
    /// The bits to round away stochastically beforehand, from rows that have changed only slightly.
    dither: Option<u32>,
    apply: &'a RoundRows<'a>,
}
