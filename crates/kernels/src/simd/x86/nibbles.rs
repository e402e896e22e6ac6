//! Four-bit codes to a product's words, in AVX2 and AVX-512. Decoding a token is mostly this.

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::simd::{Levels, MAX_LANES};

/// An array of four, unrolled even where closures would not be inlined.
macro_rules! four {
    (|$index:ident| $item:expr) => {
        four!($index, $item, 0 1 2 3)
    };
    ($index:ident, $item:expr, $($value:literal)*) => {
        [$({
            let $index: usize = $value;
            $item
        }),*]
    };
}

/// Transposes the 4×4 blocks of 32-bit lanes that lie in each 128 bits of four vectors.
macro_rules! transposed {
    ($rows:expr, $low32:ident, $high32:ident, $low64:ident, $high64:ident) => {{
        let [a, b, c, d] = $rows;
        let (low_ab, high_ab, low_cd, high_cd) = ($low32(a, b), $high32(a, b), $low32(c, d), $high32(c, d));
        [$low64(low_ab, low_cd), $high64(low_ab, low_cd), $low64(high_ab, high_cd), $high64(high_ab, high_cd)]
    }};
    (256; $rows:expr) => {
        transposed!(
            $rows,
            _mm256_unpacklo_epi32,
            _mm256_unpackhi_epi32,
            _mm256_unpacklo_epi64,
            _mm256_unpackhi_epi64
        )
    };
    (512; $rows:expr) => {
        transposed!(
            $rows,
            _mm512_unpacklo_epi32,
            _mm512_unpackhi_epi32,
            _mm512_unpacklo_epi64,
            _mm512_unpackhi_epi64
        )
    };
}

/// Where each four rows of a block start, and the bytes from one row to the next. Panics unless there are `rows`.
#[inline(always)]
fn starts(codes: &[[u8; 32]], stride: usize, rows: usize) -> ([*const u8; 4], usize) {
    assert!(stride <= codes.len() && stride * (rows - 1) < codes.len(), "a block for each lane");
    (four!(|first| codes.as_ptr().wrapping_add(4 * first * stride).cast()), 32 * stride)
}

/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub(super) unsafe fn transpose_avx2(codes: &[[u8; 32]], stride: usize, half: usize) -> [__m256i; 4] {
    let ((starts, step), half) = (starts(codes, stride, 8), half % 2);
    // SAFETY: the caller's promise, and each load lies in one of the rows that were just counted.
    unsafe {
        transposed!(256; four!(|row| _mm256_loadu2_m128i(
            starts[1].add(row * step + 16 * half).cast(),
            starts[0].add(row * step + 16 * half).cast()
        )))
    }
}

/// The levels of the first or the `second` four of each lane's eight codes. Each byte of a level is looked up on its
/// own, because shuffles across 128 bits are slow before Zen 4.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub(super) unsafe fn look_up_avx2(codes: __m256i, levels: &Levels, second: bool) -> [__m256; 4] {
    // SAFETY: the caller's promise, and each table is 16 bytes.
    unsafe {
        let by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        let bytes = _mm256_shuffle_epi8(codes, _mm256_broadcastsi128_si256(by_byte));
        // The first two bytes of every lane, or the last two: each one's high nibble, and then its low one.
        let (high, nibble) = (_mm256_srli_epi16::<4>(bytes), _mm256_set1_epi8(15));
        let codes =
            if second { _mm256_unpackhi_epi32(high, bytes) } else { _mm256_unpacklo_epi32(high, bytes) };
        let codes = _mm256_and_si256(codes, nibble);
        let [a, b, c, d] = four!(|byte| {
            let table = _mm_loadu_si128(levels.bytes[byte].as_ptr().cast());
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes)
        });
        let (low_ab, low_cd) = (_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d));
        let (high_ab, high_cd) = (_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d));
        [
            _mm256_castsi256_ps(_mm256_unpacklo_epi16(low_ab, low_cd)),
            _mm256_castsi256_ps(_mm256_unpackhi_epi16(low_ab, low_cd)),
            _mm256_castsi256_ps(_mm256_unpacklo_epi16(high_ab, high_cd)),
            _mm256_castsi256_ps(_mm256_unpackhi_epi16(high_ab, high_cd)),
        ]
    }
}

/// The two halves of 16 blocks. Each is four vectors, and the `n`th 128 bits of vector `v` are from row `4n + v`.
///
/// # Safety
/// The processor has AVX-512.
#[inline(always)]
unsafe fn halves(codes: &[[u8; 32]], stride: usize) -> [[__m512i; 4]; 2] {
    let (starts, step) = starts(codes, stride, 16);
    // SAFETY: the caller's promise, and each load is one of the rows that were just counted.
    unsafe {
        macro_rules! two_rows {
            ($first:literal) => {
                four!(|row| _mm512_inserti64x4::<1>(
                    _mm512_castsi256_si512(_mm256_loadu_si256(starts[$first].add(row * step).cast())),
                    _mm256_loadu_si256(starts[$first + 1].add(row * step).cast())
                ))
            };
        }
        let (top, bottom) = (two_rows!(0), two_rows!(2));
        [
            four!(|row| _mm512_shuffle_i32x4::<0x88>(top[row], bottom[row])),
            four!(|row| _mm512_shuffle_i32x4::<0xdd>(top[row], bottom[row])),
        ]
    }
}

/// # Safety
/// The processor has AVX-512.
#[inline(always)]
pub(super) unsafe fn transpose_avx512(codes: &[[u8; 32]], stride: usize) -> [[__m512i; 4]; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let [first, second] = halves(codes, stride);
        [transposed!(512; first), transposed!(512; second)]
    }
}

/// The four words of each lane's eight codes.
///
/// # Safety
/// The processor has AVX-512 with bf16.
#[inline(always)]
pub(super) unsafe fn look_up_avx512_bf16(codes: __m512i, levels: __m512, scales: __m512) -> [__m512; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        // Rounding pairs neighbouring lanes. So each row takes two, and half the rows take a vector.
        let twice = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let (lower, upper) = (twice, _mm512_add_epi32(twice, _mm512_set1_epi32(8)));
        let high = _mm512_srli_epi32::<4>(codes);
        macro_rules! values {
            ($order:ident, $byte:ident) => {{
                let codes = _mm512_permutex2var_epi32(high, $order, codes);
                let codes = _mm512_srl_epi32(codes, _mm_cvtsi32_si128(8 * $byte as i32));
                _mm512_mul_ps(_mm512_permutexvar_ps(codes, levels), _mm512_permutexvar_ps($order, scales))
            }};
        }
        four!(|byte| transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(
            values!(upper, byte),
            values!(lower, byte)
        )))
    }
}

/// Scales and rounds each row's 16 levels instead of its 64 values. One look-up serves four rows.
///
/// Inlined in a loop, it would keep every row's address on the stack.
///
/// # Safety
/// The processor has AVX-512 with bf16.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(super) unsafe fn expand_avx512_bf16(
    codes: &[[u8; 32]],
    stride: usize,
    scales: &[f32; MAX_LANES],
    levels: &Levels,
    words: &mut [f32],
) {
    let out = words[..31 * 64 + 16].as_mut_ptr();
    // SAFETY: the caller's promise, and the last store is of 16 words in row 31.
    unsafe {
        let levels = _mm512_loadu_ps(levels.values.as_ptr());
        macro_rules! two_tables {
            ($first:literal) => {
                four!(|row| transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(
                    _mm512_mul_ps(levels, _mm512_set1_ps(scales[$first + row + 4])),
                    _mm512_mul_ps(levels, _mm512_set1_ps(scales[$first + row]))
                )))
            };
        }
        let (top, bottom, halves) = (two_tables!(0), two_tables!(8), halves(codes, stride));
        let own_table = transmute::<[[u8; 16]; 4], __m512i>([[0; 16], [16; 16], [32; 16], [48; 16]]);
        four!(|quarter| {
            // The low byte of each 16 bits names a value of an even word, and the high byte one of an odd word.
            let indices = four!(|row| {
                let bytes = halves[quarter / 2][row];
                let codes = match quarter % 2 {
                    0 => _mm512_unpacklo_epi16(_mm512_srli_epi16::<4>(bytes), bytes),
                    _ => _mm512_unpackhi_epi16(_mm512_srli_epi16::<4>(bytes), bytes),
                };
                _mm512_or_si512(_mm512_and_si512(codes, _mm512_set1_epi8(15)), own_table)
            });
            let shifted = four!(|row| _mm512_srli_epi16::<8>(indices[row]));
            for (odd, indices) in [indices, shifted].into_iter().enumerate() {
                let words = transposed!(512; four!(|row| _mm512_permutex2var_epi16(top[row], indices[row], bottom[row])));
                four!(|word| _mm512_storeu_si512(
                    out.add((8 * quarter + 2 * word + odd) * 64).cast(),
                    words[word]
                ));
            }
        });
    }
}
