//! [`Simd::expand_columns`](super::Simd::expand_columns) in AVX2 and AVX-512. Decoding a token is mostly this.
//!
//! None is inlined. In its caller's loop, every row's address would be worked out beforehand and kept on the stack.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Levels, MAX_LANES, Simd};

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

/// Panics unless `codes` has `S::LANES` rows, and `words` has room for them as columns.
#[inline(always)]
pub(super) fn check<S: Simd>(codes: &[[u8; 32]], stride: usize, words: &[f32]) {
    let depth = if S::PAIRS { 32 } else { 64 };
    assert!(stride <= codes.len() && stride * (S::LANES - 1) < codes.len());
    assert!(words.len() >= ((depth - 1) * S::TILE_VECTORS + 1) * S::LANES);
}

/// Where each four rows of a block start, and the bytes from one row to the next.
macro_rules! rows {
    ($codes:expr, $stride:expr) => {
        (four!(|first| $codes.cast::<u8>().wrapping_add(4 * first * 32 * $stride)), 32 * $stride)
    };
}

/// Looks each byte of a level up on its own, because shuffles across 128 bits are slow before Zen 4.
///
/// # Safety
/// The processor has AVX2, `codes` has eight rows, and `out` has 64 rows of 16 words, less its last eight words.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn expand_avx2(
    codes: *const [u8; 32],
    stride: usize,
    scales: &[f32; MAX_LANES],
    levels: &Levels,
    out: *mut f32,
) {
    // SAFETY: the caller's promise covers the instructions, the reads and the writes.
    unsafe {
        let planes =
            four!(|byte| _mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(levels.bytes[byte])));
        let by_byte =
            _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
        let (scales, nibble) = (_mm256_loadu_ps(scales.as_ptr()), _mm256_set1_epi8(15));
        let (starts, step) = rows!(codes, stride);
        for half in 0..2 {
            let rows = four!(|row| _mm256_loadu2_m128i(
                starts[1].add(row * step + 16 * half).cast(),
                starts[0].add(row * step + 16 * half).cast()
            ));
            let words = transposed!(256; rows);
            four!(|word| {
                let bytes = _mm256_shuffle_epi8(words[word], by_byte);
                let codes = [
                    _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), nibble),
                    _mm256_and_si256(bytes, nibble),
                ];
                for (second, codes) in codes.into_iter().enumerate() {
                    let [a, b, c, d] = four!(|byte| _mm256_shuffle_epi8(planes[byte], codes));
                    let (low_ab, low_cd) = (_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d));
                    let (high_ab, high_cd) = (_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d));
                    let levels = [
                        _mm256_unpacklo_epi16(low_ab, low_cd),
                        _mm256_unpackhi_epi16(low_ab, low_cd),
                        _mm256_unpacklo_epi16(high_ab, high_cd),
                        _mm256_unpackhi_epi16(high_ab, high_cd),
                    ];
                    four!(|byte| _mm256_storeu_ps(
                        out.add((32 * half + 8 * word + 2 * byte + second) * 16),
                        _mm256_mul_ps(_mm256_castsi256_ps(levels[byte]), scales)
                    ));
                }
            });
        }
    }
}

/// The block's two halves. Each is four vectors, and the `n`th 128 bits of vector `v` are from row `4n + v`.
///
/// # Safety
/// The processor has AVX-512, and `codes` has 16 rows.
#[inline(always)]
unsafe fn halves(codes: *const [u8; 32], stride: usize) -> [[__m512i; 4]; 2] {
    // SAFETY: the caller's promise covers the instructions and the reads.
    unsafe {
        let (starts, step) = rows!(codes, stride);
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
/// The processor has AVX-512, `codes` has 16 rows, and `out` has 64 rows of 64 words, less its last 48 words.
#[inline(never)]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn expand_avx512(
    codes: *const [u8; 32],
    stride: usize,
    scales: &[f32; MAX_LANES],
    levels: &Levels,
    out: *mut f32,
) {
    // SAFETY: the caller's promise covers the instructions, the reads and the writes.
    unsafe {
        let levels = _mm512_loadu_ps(levels.values.as_ptr());
        let scales = _mm512_loadu_ps(scales.as_ptr());
        for (half, rows) in halves(codes, stride).into_iter().enumerate() {
            let words = transposed!(512; rows);
            four!(|word| for code in 0..8 {
                let codes = _mm512_srl_epi32(words[word], _mm_cvtsi32_si128(4 * (code ^ 1) as i32));
                let values = _mm512_mul_ps(_mm512_permutexvar_ps(codes, levels), scales);
                _mm512_storeu_ps(out.add((32 * half + 8 * word + code) * 64), values);
            });
        }
    }
}

/// Scales and rounds each row's 16 levels instead of its 64 values. One look-up serves four rows.
///
/// # Safety
/// The processor has AVX-512 with bf16, `codes` has 16 rows, and `out` has 32 rows of 64 words, less its last 48 words.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(super) unsafe fn expand_avx512_bf16(
    codes: *const [u8; 32],
    stride: usize,
    scales: &[f32; MAX_LANES],
    levels: &Levels,
    out: *mut f32,
) {
    // SAFETY: the caller's promise covers the instructions, the reads and the writes.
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
