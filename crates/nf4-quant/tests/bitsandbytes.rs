//! The format, against tensors that bitsandbytes wrote.

use std::collections::HashMap;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use kernels::cpu::Isa;
use nf4_quant::{Error, Nf4Matrix};
use tensor_file::TensorFile;

const NAMES: [&str; 4] = ["large", "odd", "one_block", "ties"];

fn read(name: &str) -> Option<TensorData> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/bitsandbytes.safetensors");
    TensorFile::open(&path).unwrap().read(name).ok()
}

fn stored(name: &str) -> HashMap<&'static str, TensorData> {
    Nf4Matrix::SUFFIXES
        .into_iter()
        .filter_map(|suffix| Some((suffix, read(&format!("{name}{suffix}"))?)))
        .collect()
}

fn quantized(name: &str) -> Nf4Matrix {
    Nf4Matrix::quantize(&read(&format!("{name}.input")).unwrap()).unwrap()
}

#[test]
fn nibbles_and_levels_are_equal() {
    for isa in Isa::available() {
        isa.choose();
        for name in NAMES {
            let (ours, theirs) =
                (HashMap::<_, _>::from_iter(quantized(name).to_bitsandbytes()), stored(name));
            assert_eq!(ours[""], theirs[""], "{name} on {isa}");
            assert_eq!(ours[".quant_map"], theirs[".quant_map"]);
        }
    }
}

#[test]
fn nested_scales_are_equal_but_for_rounding() {
    let (ours, theirs) = (HashMap::<_, _>::from_iter(quantized("large").to_bitsandbytes()), stored("large"));
    for part in [".nested_quant_map", ".nested_absmax"] {
        for (ours, theirs) in ours[part].iter::<f32>().zip(theirs[part].iter::<f32>()) {
            assert!((ours - theirs).abs() <= 3e-7 * theirs.abs(), "{part}: {ours} and {theirs}");
        }
    }
    // bitsandbytes' CPU encoder goes through a coarse table, and misses the nearest level near zero.
    let levels: Vec<f32> = theirs[".nested_quant_map"].iter().collect();
    for (ours, theirs) in ours[".absmax"].iter::<u8>().zip(theirs[".absmax"].iter::<u8>()) {
        assert!(ours.abs_diff(theirs) <= 1 || (levels[ours as usize] - levels[theirs as usize]).abs() < 1e-4);
    }
}

#[test]
fn their_bytes_decode_to_their_values() {
    for isa in Isa::available() {
        isa.choose();
        for name in NAMES {
            let expected: Vec<f32> = read(&format!("{name}.decoded")).unwrap().iter().collect();
            assert_eq!(
                Nf4Matrix::from_bitsandbytes(stored(name)).unwrap().dequantize(),
                expected,
                "{name} on {isa}"
            );
        }
    }
}

#[test]
fn our_bytes_read_back_whole() {
    for matrix in NAMES.map(quantized) {
        assert_eq!(Nf4Matrix::from_bitsandbytes(matrix.to_bitsandbytes()).unwrap(), matrix);
    }
}

#[test]
fn a_missing_or_short_part_is_refused() {
    for suffix in stored("large").into_keys() {
        let mut parts = stored("large");
        let whole = parts.remove(suffix).unwrap();
        assert!(
            matches!(Nf4Matrix::from_bitsandbytes(parts.clone()), Err(Error::MissingPart { .. })),
            "{suffix}"
        );
        let bytes = whole.as_bytes()[whole.dtype.size()..].to_vec();
        parts.insert(suffix, TensorData::from_bytes_vec(bytes, [whole.num_elements() - 1], whole.dtype));
        assert!(matches!(Nf4Matrix::from_bitsandbytes(parts), Err(Error::MalformedPart { .. })), "{suffix}");
    }
}

#[test]
fn what_cannot_be_quantised_is_refused() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut values = vec![1.0; 200];
        values[130] = bad;
        assert!(matches!(
            Nf4Matrix::quantize(&TensorData::new(values, [2, 100])),
            Err(Error::NotFinite { index: 128 })
        ));
    }
    let empty = TensorData::from_bytes_vec(vec![], [0, 4], DType::F32);
    for data in [TensorData::from([1.0f32]), TensorData::from([[1i32]]), empty] {
        assert!(matches!(Nf4Matrix::quantize(&data), Err(Error::NotAFloatMatrix { .. })));
    }
}
