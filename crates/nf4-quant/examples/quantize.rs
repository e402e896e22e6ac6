//! Quantises every matrix of a safetensors file: `quantize IN.safetensors OUT.safetensors`.
//!
//! The output holds what bitsandbytes would store for each, and its decoded values as `NAME.decoded`.

use std::error::Error;
use std::path::PathBuf;

use burn::tensor::TensorData;
use nf4_quant::Nf4Matrix;
use tensor_file::TensorFile;

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [input, output] = &paths[..] else {
        return Err("usage: quantize IN.safetensors OUT.safetensors".into());
    };
    let mut input = TensorFile::open(input)?;
    let mut tensors = Vec::new();
    for name in input.names() {
        if input.shape(&name).is_some_and(|shape| shape.len() == 2) {
            let matrix = Nf4Matrix::quantize(&input.read(&name)?)?;
            tensors.extend(
                matrix.to_bitsandbytes().into_iter().map(|(suffix, data)| (format!("{name}{suffix}"), data)),
            );
            tensors.push((format!("{name}.decoded"), TensorData::new(matrix.dequantize(), matrix.dims())));
        }
    }
    Ok(tensor_file::write(output, &tensors)?)
}
