//! Four lanes in plain Rust. The compiler turns them into NEON or SSE2.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::bf16;

use super::{Levels, Simd};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Portable<const PAIRS: bool>;

#[derive(Clone, Copy)]
pub(crate) struct Lanes([f32; 4]);

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl $name for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

fn word(low: f32, high: f32) -> f32 {
    let bits = |value| u32::from(bf16::from_f32(value).to_bits());
    f32::from_bits(bits(low) | bits(high) << 16)
}

impl<const PAIRS: bool> Simd for Portable<PAIRS> {
    type Vector = Lanes;
    type Square = [Lanes; 4];

    const LANES: usize = 4;
    // NEON has 32 registers, and SSE2 has 16.
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
    const PAIRS: bool = PAIRS;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        Lanes([value; 4])
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Lanes {
        Lanes(*values.first_chunk().expect("a whole vector"))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Lanes {
        let words = bytes.as_chunks().0;
        Lanes(from_fn(|lane| f32::from_le_bytes(words[lane])))
    }

    #[inline(always)]
    fn store(self, vector: Lanes, values: &mut [f32]) {
        values[..4].copy_from_slice(&vector.0);
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        // Without the instruction, `mul_add` is a library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Lanes(from_fn(|lane| a.0[lane].mul_add(b.0[lane], c.0[lane])))
        } else {
            a * b + c
        }
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        Lanes(from_fn(|lane| if a.0[lane] > b.0[lane] { a.0[lane] } else { b.0[lane] }))
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        Lanes(from_fn(|lane| if a.0[lane] < b.0[lane] { a.0[lane] } else { b.0[lane] }))
    }

    #[inline(always)]
    fn sum(self, vector: Lanes) -> f32 {
        (vector.0[0] + vector.0[2]) + (vector.0[1] + vector.0[3])
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: Lanes) -> Lanes {
        Lanes(vector.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8], levels: &[f32; 16]) -> Lanes {
        Lanes(
            [bytes[0] >> 4, bytes[0] & 15, bytes[1] >> 4, bytes[1] & 15]
                .map(|code| levels[usize::from(code)]),
        )
    }

    #[inline(always)]
    fn transpose_codes(self, codes: &[[u8; 32]], stride: usize) -> [Lanes; 8] {
        from_fn(|word| Lanes(from_fn(|row| f32::from_le_bytes(codes[row * stride].as_chunks().0[word]))))
    }

    #[inline(always)]
    fn look_up_lanes(self, codes: Lanes, levels: &Levels, scales: Lanes, mut each: impl FnMut(usize, Lanes)) {
        let values = |shift: usize| {
            Lanes(from_fn(|lane| levels.values[codes.0[lane].to_bits() as usize >> shift & 15])) * scales
        };
        for byte in 0..4 {
            let (first, second) = (values(8 * byte + 4), values(8 * byte));
            if PAIRS {
                each(byte, self.pair_lanes(first, second));
            } else {
                each(2 * byte, first);
                each(2 * byte + 1, second);
            }
        }
    }

    #[inline(always)]
    fn zero_square(self) -> [Lanes; 4] {
        [self.splat(0.0); 4]
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Lanes; 4]) {
        *square = from_fn(|row| Lanes(from_fn(|lane| square[lane].0[row])));
    }

    #[inline(always)]
    fn dot_words(self, sum: Lanes, a: Lanes, b: Lanes) -> Lanes {
        if !PAIRS {
            return self.mul_add(a, b, sum);
        }
        let ([low_a, high_a], [low_b, high_b]) = (self.split_pairs(a), self.split_pairs(b));
        sum + high_a * high_b + low_a * low_b
    }

    #[inline(always)]
    fn pair_lanes(self, low: Lanes, high: Lanes) -> Lanes {
        Lanes(from_fn(|lane| word(low.0[lane], high.0[lane])))
    }

    #[inline(always)]
    fn pair_neighbours(self, Lanes(first): Lanes, Lanes(second): Lanes) -> Lanes {
        let (even, odd) =
            ([first[0], first[2], second[0], second[2]], [first[1], first[3], second[1], second[3]]);
        self.pair_lanes(Lanes(even), Lanes(odd))
    }

    #[inline(always)]
    fn zip_words(self, low: Lanes, high: Lanes) -> [Lanes; 2] {
        let value = |words: Lanes, index: usize| words.0[index / 2].to_bits() >> (index % 2 * 16) & 0xffff;
        let word = |index| f32::from_bits(value(low, index) | value(high, index) << 16);
        [0, 4].map(|first| Lanes(from_fn(|lane| word(first + lane))))
    }

    #[inline(always)]
    fn split_pairs(self, Lanes(pairs): Lanes) -> [Lanes; 2] {
        [
            Lanes(from_fn(|lane| f32::from_bits(pairs[lane].to_bits() << 16))),
            Lanes(from_fn(|lane| f32::from_bits(pairs[lane].to_bits() & 0xffff_0000))),
        ]
    }
}
