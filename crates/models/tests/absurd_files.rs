//! Files that are well formed, but whose numbers would overflow or whose reading would exhaust the memory.

use std::fs;
use std::path::Path;

use burn::tensor::TensorData;
use models::ModelConfig;
use nf4_quant::{Int8Matrix, Nf4Matrix};
use serde_json::{Value, json};
use tensor_file::TensorFile;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures").join(name)).unwrap()
}

#[test]
fn sizes_whose_products_overflow_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (model, keys, cause) in [
        ("llama", "hidden_size num_attention_heads head_dim", "`head_dim` makes"),
        ("qwen3_moe", "num_experts moe_intermediate_size", "`moe_intermediate_size` makes"),
        ("qwen3_moe", "num_experts num_experts_per_tok", "the limit is 256"),
        (
            "qwen3_5_moe",
            "linear_num_value_heads linear_key_head_dim linear_value_head_dim",
            "`linear_key_head_dim`",
        ),
        ("qwen3_5_moe", "linear_num_value_heads linear_value_head_dim", "makes a tensor"),
    ] {
        let mut config: Value = serde_json::from_slice(&fixture(&format!("{model}/config.json"))).unwrap();
        keys.split(' ').for_each(|key| config[key] = json!(1 << 24));
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let error = ModelConfig::load(folder.path()).unwrap_err().to_string();
        assert!(error.contains(cause), "{keys}: {error}");
    }
}

#[test]
fn finite_scales_that_decode_to_an_infinity_are_refused() {
    let mut parts = Nf4Matrix::random([2, 64], 1.0, 0).to_bitsandbytes();
    for (_, data) in parts.iter_mut().filter(|(suffix, _)| suffix.starts_with(".nested")) {
        *data = TensorData::new(vec![1e30_f32; data.num_elements()], data.shape.clone());
    }
    assert!(matches!(Nf4Matrix::from_bitsandbytes(parts), Err(nf4_quant::Error::NotFinite { index: 0 })));

    let int8 = |scale: f32| Int8Matrix::from_bitsandbytes(&[[i8::MIN]].into(), &[scale].into(), None);
    assert_eq!(int8(127.0).unwrap().dequantize(), [-128.0]);
    assert!(int8(f32::MAX).is_err());
}

#[test]
fn an_int8_matrix_with_no_columns_is_refused() {
    let codes = TensorData::new(Vec::<i8>::new(), [1, 0]);
    assert!(Int8Matrix::from_bitsandbytes(&codes, &[1.0_f32].into(), None).is_err());
}

#[test]
fn a_pickle_cannot_multiply_large_values_through_its_memo() {
    let (folder, archive) = (tempfile::tempdir().unwrap(), fixture("mistral-bin/views.bin"));
    let start = archive.windows(2).position(|bytes| bytes == b"\x80\x02").unwrap();
    // Each of these takes the place of the archive's pickle, and would leave an empty dictionary.
    let open = |pickle: &[&[u8]]| {
        let (mut archive, pickle) = (archive.clone(), pickle.concat());
        archive[start..start + pickle.len()].copy_from_slice(&pickle);
        fs::write(folder.path().join("t.bin"), archive).unwrap();
        TensorFile::open(&folder.path().join("t.bin")).map(|file| file.names().len()).ok()
    };
    assert_eq!(open(&[b"}(", &[b'N'; 16], b"tb."]), Some(0));
    assert_eq!(open(&[b"}(", &[b'N'; 17], b"tb."]), None);
    assert_eq!(open(&[b"}q\0bh\0."]), None);
}
