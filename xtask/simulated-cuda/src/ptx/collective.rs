//! The instructions that a whole warp does together, with the layouts of the PTX manual.

use std::array::from_fn;

use super::memory::{Access, Memory, Space, bits};
use super::types::{Opcode, Type};
use super::{Lanes, Operand, address};
use crate::Fault;
use crate::wide::wide;

pub enum Collective {
    /// `movmatrix`.
    Transpose,
    /// `ldmatrix.m8n8`.
    LoadMatrices { transposed: bool },
    /// `mma.m16n8k16.row.col` or `mma.m16n8k8.row.col`, from this type into f32.
    Mma(Type),
    /// `wmma.load` or `wmma.store`.
    Transfer { stores: bool, space: Space, kind: Type, shape: [usize; 2], by_column: bool },
    /// `wmma.mma`, from this type into f32.
    Wmma(Type, [usize; 3]),
}

/// The `m`, `n` and `k` of a modifier such as `m16n8k16`.
fn shape(modifier: &str) -> Option<[usize; 3]> {
    let sizes = modifier.strip_prefix('m')?.split(['n', 'k']).map(|size| size.parse().ok());
    sizes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// The register, lane and shift of a fragment's `index`th element, in row-major order. `wmma` leaves
/// the layout open, so any will do.
fn place(index: usize, kind: Type) -> (usize, usize, usize) {
    let (slot, per_register) = (index / 32, 32 / kind.bits() as usize);
    (slot / per_register, index % 32, slot % per_register * 16)
}

impl Collective {
    pub fn parse(opcode: &Opcode<'_>) -> Option<Self> {
        let shape = opcode.modifiers.iter().find_map(|modifier| shape(modifier));
        let input = if opcode.has("bf16") { Type::Bf16 } else { Type::F16 };
        let floats = opcode.types.iter().all(|kind| kind.is_float()) && !opcode.has("tf32");
        Some(match (opcode.name, &opcode.modifiers[..]) {
            ("movmatrix", _) => Self::Transpose,
            ("ldmatrix", _) if opcode.has("m8n8") => Self::LoadMatrices { transposed: opcode.has("trans") },
            ("mma", _) if floats && matches!(shape?, [16, 8, 8 | 16]) && opcode.types[0] == Type::F32 => {
                Self::Mma(input)
            }
            ("wmma", ["mma", ..]) if floats && opcode.types[0] == Type::F32 => Self::Wmma(input, shape?),
            ("wmma", [direction @ ("load" | "store"), matrix, ..]) if floats => {
                let [m, n, k] = shape?;
                let shape = match *matrix {
                    "a" => [m, k],
                    "b" => [k, n],
                    _ => [m, n],
                };
                let (stores, kind, by_column) = (*direction == "store", opcode.types[0], opcode.has("col"));
                Self::Transfer { stores, space: Space::of(opcode), kind, shape, by_column }
            }
            _ => return None,
        })
    }

    pub fn execute(
        &self,
        operands: &[Operand],
        registers: &mut [Lanes],
        memory: &mut Memory<'_>,
        thread: usize,
    ) -> Result<(), Fault> {
        let results = match *self {
            Self::Transpose => {
                let rows = &registers[operands[1][0]];
                let at = |row: usize, column: usize| rows[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
                vec![from_fn(|lane| at(lane % 4 * 2, lane / 4) | at(lane % 4 * 2 + 1, lane / 4) << 16)]
            }
            Self::LoadMatrices { transposed } => {
                return load_matrices(operands, registers, memory, thread, transposed);
            }
            Self::Mma(kind) => {
                wide(
                    #[inline(always)]
                    || mma(operands, registers, kind),
                );
                return Ok(());
            }
            Self::Wmma(kind, shape) => wmma(operands, registers, kind, shape),
            Self::Transfer { stores, space, kind, shape: [rows, columns], by_column } => {
                let (at, fragment) =
                    if stores { (&operands[0], &operands[1]) } else { (&operands[1], &operands[0]) };
                let start = address(registers, at, 0);
                let (stride, size) = (registers[operands[2][0]][0] as u32 as usize, kind.bits() as usize / 8);
                if !start.is_multiple_of(32) || !(stride * size).is_multiple_of(16) {
                    return Err(format!("a fragment at {start:#x} with stride {stride} is misaligned"));
                }
                let mut loaded = vec![[0; 32]; fragment.len()];
                for index in 0..rows * columns {
                    let (row, column, (register, lane, shift)) =
                        (index / columns, index % columns, place(index, kind));
                    let offset = if by_column { column * stride + row } else { row * stride + column };
                    let access = if stores { Access::Write } else { Access::Read };
                    let bytes = memory.bytes(space, start + (offset * size) as u64, size, thread, access)?;
                    match stores {
                        true => bytes.copy_from_slice(
                            &(registers[fragment[register]][lane] >> shift).to_le_bytes()[..size],
                        ),
                        false => loaded[register][lane] |= bits(bytes) << shift,
                    }
                }
                if stores { Vec::new() } else { loaded }
            }
        };
        operands[0].iter().zip(results).for_each(|(register, result)| registers[*register] = result);
        Ok(())
    }
}

/// Lanes `8i..8i + 8` name the rows of the `i`th matrix. Four lanes in turn each get two elements of a row.
fn load_matrices(
    operands: &[Operand],
    registers: &mut [Lanes],
    memory: &mut Memory<'_>,
    thread: usize,
    transposed: bool,
) -> Result<(), Fault> {
    let addresses: Lanes = from_fn(|lane| address(registers, &operands[1], lane));
    for (register, addresses) in operands[0].iter().zip(addresses.chunks(8)) {
        let mut rows = [[0; 8]; 8];
        for (row, address) in rows.iter_mut().zip(addresses) {
            let bytes = memory.bytes(Space::Shared, *address, 16, thread, Access::Read)?.as_chunks().0;
            *row = from_fn(|column| u16::from_le_bytes(bytes[column]));
        }
        if transposed {
            rows = from_fn(|row| from_fn(|column| rows[column][row]));
        }
        let pairs = rows.as_flattened();
        registers[*register] =
            from_fn(|lane| u64::from(pairs[2 * lane]) | u64::from(pairs[2 * lane + 1]) << 16);
    }
    Ok(())
}

/// A register as a matrix of 8 by 8, in which four lanes in turn each hold two elements of a row.
#[inline(always)]
fn square(register: &Lanes, kind: Type) -> [[f32; 8]; 8] {
    let mut values = [[0.0; 8]; 8];
    let pairs = values.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(register);
    match kind {
        Type::Bf16 => pairs.for_each(|(pair, bits)| {
            *pair = [bits << 16, bits >> 16 << 16].map(|it| f32::from_bits(it as u32))
        }),
        _ => pairs.for_each(|(pair, bits)| *pair = [*bits, bits >> 16].map(|it| Type::F16.float(it) as f32)),
    }
    values
}

#[inline(always)]
fn mma(operands: &[Operand], registers: &mut [Lanes], kind: Type) {
    let mut sums = [[[0.0f32; 8]; 8]; 2];
    // Each register of `b` covers eight of the depth, and goes with two of `a`.
    for (a, b) in operands[1].chunks(2).zip(&operands[2]) {
        let columns = square(&registers[*b], kind);
        let b: [[f32; 8]; 8] = from_fn(|depth| from_fn(|column| columns[column][depth]));
        for (sums, a) in sums.iter_mut().zip(a) {
            for (sums, a) in sums.iter_mut().zip(square(&registers[*a], kind)) {
                for depth in 0..8 {
                    *sums = from_fn(|column| sums[column] + a[depth] * b[depth][column]);
                }
            }
        }
    }
    let mut results = [[0; 32]; 4];
    for (index, result) in results.iter_mut().enumerate() {
        let (sums, before) = (sums[index / 2].as_flattened(), &registers[operands[3][index]]);
        for lane in 0..32 {
            result[lane] =
                (sums[2 * lane + index % 2] + f32::from_bits(before[lane] as u32)).to_bits().into();
        }
    }
    operands[0].iter().zip(results).for_each(|(register, result)| registers[*register] = result);
}

fn wmma(operands: &[Operand], registers: &[Lanes], kind: Type, [m, n, k]: [usize; 3]) -> Vec<Lanes> {
    let matrix = |operand: usize, count: usize, kind: Type| -> Vec<f64> {
        let places = (0..count).map(|index| place(index, kind));
        places
            .map(|(register, lane, shift)| kind.float(registers[operands[operand][register]][lane] >> shift))
            .collect()
    };
    let (a, b, c) = (matrix(1, m * k, kind), matrix(2, k * n, kind), matrix(3, m * n, Type::F32));
    let result = |index: usize| {
        let product: f64 = (0..k).map(|depth| a[index / n * k + depth] * b[depth * n + index % n]).sum();
        Type::F32.round(product + c[index])
    };
    (0..m * n / 32).map(|register| from_fn(|lane| result(32 * register + lane))).collect()
}
