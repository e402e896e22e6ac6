use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::*;

/// What ggml's `ggml_quantize_chunk` makes of the first block of [`sample`], and the squared error of
/// its own decoding of that.
const FROM_GGML: [(Encoding, &str, f32); 4] = [
    (Encoding::Q5_0, "53a0b1ee1a0ceeb829e3444da29a1ef86b67ec078c99", 2.3236e-04),
    (Encoding::Q8_0, "5c14943d3464e19872af0fbea5c51ec5a4bc0dac6f95de6030397a0ad2d30d7f3f39", 3.3899e-06),
    (
        Encoding::Q4K,
        "0f180123888fd8dc88d0d6d9851f21fff06b1a0e35a04f3158b2513359b3411238811ee0f53dca8b9fd84404084fbb6b\
         45285ed9684a71db794b61cb481a3f8805e6fb24b07175bd29f9ec04803f2259dd37d6b8df38d6a8ce17a4768bd45021\
         266febabafe75212063ea8584b61dc7b65476eb755263c8512e3f830ce8f82cb4707fb32af5e4078e29174ac05a486ad",
        9.5762e-02,
    ),
    (
        Encoding::Q6K,
        "6ebf2154a91d40f76ce2490098410a934d15f5aa78686482727eab9b9d110062bf1a45510d8ae31ce691287f775f0388\
         624c19f4e1e0edecfb1a3b5c8ecf005487e037fda03ca59d6311bec820015ffc1612f2610033e5d64797ccd073ea4c72\
         3ccc5fe59f3cfca077310ff0d4cbb7b5c6c401024373a8fc5f91f369bf43c740afd48110929b7403558fb71395dbc753\
         ed270ca3327c610594110aee7d88f599ac928e1dace18e6dfc321aba094f7703aee801f54482bb5f3e7c654ae96b6049\
         f1ef1de2cececdc2beb94aaba2a487802b0c",
        6.3593e-03,
    ),
];

/// The values are finely spaced: on a coarse grid there are ties, which the order of a sum decides.
fn sample(count: usize) -> Vec<f32> {
    let value = |i: i32| ((i * i * 7919 + i * 104_729) % 65_521 - 30_000) * (1 + i / 32);
    (0..count as i32).map(|i| value(i) as f32 / 262_144.0).collect()
}

/// The bytes, and the squared error of the values that they stand for.
fn encode(encoding: Encoding, values: &[f32]) -> (Vec<u8>, f32) {
    let (mut rounded, mut bytes) = (values.to_vec(), Vec::new());
    encoding.encode(Isa::current(), &mut rounded, None, &mut bytes);
    (bytes, rounded.iter().zip(values).map(|(rounded, exact)| (rounded - exact).powi(2)).sum())
}

#[test]
fn blocks_are_ggmls_byte_for_byte() {
    for (encoding, expected, expected_error) in FROM_GGML {
        let (bytes, error) = encode(encoding, &sample(encoding.block().0));
        assert_eq!(
            bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
            expected,
            "{encoding:?}"
        );
        assert!((error / expected_error - 1.0).abs() < 1e-3, "{encoding:?}: {error}");
    }
}

#[test]
fn the_error_is_within_half_a_step_for_any_scale_sign_or_spread() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for case in 0..200 {
        let scale = 10f32.powi(rng.random_range(-2..3));
        let (centre, spread) =
            [(0.0, 1.0), (1.0, 1.0), (-1.0, 1.0), (1.0, 0.0), (-1.0, 0.0), (0.0, 0.0)][case % 6];
        let values: Vec<f32> =
            (0..512).map(|_| scale * (centre + spread * rng.random_range(-1.0..1.0f32))).collect();
        for (encoding, levels) in
            [(Encoding::Q4K, 15.0), (Encoding::Q5_0, 31.0), (Encoding::Q6K, 63.0), (Encoding::Q8_0, 254.0)]
        {
            let ((bytes, error), (weights, size)) = (encode(encoding, &values), encoding.block());
            assert_eq!(bytes.len(), 512 / weights * size);
            assert!(
                (error / 512.0).sqrt() <= peak(&values).abs() / levels,
                "{encoding:?}, case {case}: {error}"
            );
        }
    }
}
