//! The tensors that bitsandbytes stores for a 4-bit weight.

use std::collections::HashMap;

use burn::tensor::{DType, Element, TensorData};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::matrix::{BLOCK, LEVELS, NESTED_BLOCK, Scales};
use crate::{Error, Nf4Matrix};

const CODES: &str = "";
const SCALES: &str = ".absmax";
const LEVEL_TABLE: &str = ".quant_map";
const NESTED_SCALES: &str = ".nested_absmax";
const NESTED_LEVEL_TABLE: &str = ".nested_quant_map";
const STATE: &str = ".quant_state.bitsandbytes__nf4";
const FP4_STATE: &str = ".quant_state.bitsandbytes__fp4";

const TYPE_NAMES: [(DType, &str); 3] =
    [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];

/// The JSON in the state tensor.
#[derive(Serialize, Deserialize)]
struct State {
    quant_type: String,
    blocksize: usize,
    dtype: String,
    shape: [usize; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_blocksize: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_offset: Option<f64>,
}

impl Nf4Matrix {
    /// What bitsandbytes adds to a weight's name for each tensor that it may store. The first, the
    /// codes, adds nothing; the second is there for every 4-bit weight.
    pub const SUFFIXES: [&str; 7] =
        [CODES, SCALES, LEVEL_TABLE, NESTED_SCALES, NESTED_LEVEL_TABLE, STATE, FP4_STATE];

    /// The tensors that bitsandbytes would store, each with its name's suffix.
    pub fn to_bitsandbytes(&self) -> Vec<(&'static str, TensorData)> {
        fn flat<E: Element>(values: &[E]) -> TensorData {
            TensorData::new(values.to_vec(), [values.len()])
        }
        let (_, dtype) =
            TYPE_NAMES.into_iter().find(|(dtype, _)| *dtype == self.original).unwrap_or(TYPE_NAMES[0]);
        let mut state = State {
            quant_type: "nf4".into(),
            blocksize: BLOCK,
            dtype: dtype.into(),
            shape: self.dims,
            nested_blocksize: None,
            nested_dtype: None,
            nested_offset: None,
        };
        let mut tensors = vec![
            (CODES, TensorData::new(self.codes.clone(), [self.codes.len(), 1])),
            (LEVEL_TABLE, flat(&LEVELS)),
        ];
        match &self.scales {
            Scales::Plain(scales) => tensors.push((SCALES, flat(scales))),
            Scales::Nested { codes, levels, scales, offset } => {
                tensors.extend([
                    (SCALES, flat(codes)),
                    (NESTED_LEVEL_TABLE, flat(&levels[..])),
                    (NESTED_SCALES, flat(scales)),
                ]);
                state.nested_blocksize = Some(NESTED_BLOCK);
                state.nested_dtype = Some("float32".into());
                state.nested_offset = Some(f64::from(*offset));
            }
        }
        tensors.push((STATE, flat(&serde_json::to_vec(&state).expect("the state is plain data"))));
        tensors
    }

    /// Takes a weight as bitsandbytes stored it, with or without double quantisation, from its
    /// tensors and their [`SUFFIXES`](Self::SUFFIXES).
    pub fn from_bitsandbytes<'a>(
        tensors: impl IntoIterator<Item = (&'a str, TensorData)>,
    ) -> Result<Self, Error> {
        let mut parts = Parts(tensors.into_iter().collect());
        if parts.0.contains_key(FP4_STATE) {
            return Err(Error::Unsupported { setting: "fp4".into() });
        }
        let state: State =
            serde_json::from_slice(parts.take(STATE)?.as_bytes()).map_err(|cause| malformed(STATE, cause))?;
        if state.quant_type != "nf4" || state.blocksize != BLOCK {
            return Err(Error::Unsupported {
                setting: format!("{:?} in blocks of {}", state.quant_type, state.blocksize),
            });
        }
        let count = state.shape[0].checked_mul(state.shape[1]).filter(|count| *count > 0);
        let count = count.ok_or_else(|| malformed(STATE, format!("its shape is {:?}", state.shape)))?;
        let original = TYPE_NAMES.into_iter().find(|(_, name)| *name == state.dtype);
        let (original, _) =
            original.ok_or_else(|| malformed(STATE, format!("its type is {:?}", state.dtype)))?;
        // Checkpoints that were cast as a whole have this table rounded; bitsandbytes never reads it.
        if parts
            .floats(LEVEL_TABLE, LEVELS.len())?
            .iter()
            .zip(LEVELS)
            .any(|(stored, level)| (stored - level).abs() > 4e-3)
        {
            return Err(malformed(LEVEL_TABLE, "these are not NF4's levels"));
        }

        let codes = parts.bytes(CODES, count.div_ceil(2))?;
        let blocks = count.div_ceil(BLOCK);
        let scales = match (state.nested_blocksize, state.nested_offset.map(|offset| offset as f32)) {
            (None, None) => Scales::Plain(parts.floats(SCALES, blocks)?),
            (Some(NESTED_BLOCK), Some(offset)) if offset.is_finite() => Scales::Nested {
                codes: parts.bytes(SCALES, blocks)?,
                levels: parts.floats(NESTED_LEVEL_TABLE, 256)?.try_into().expect("the length was checked"),
                scales: parts.floats(NESTED_SCALES, blocks.div_ceil(NESTED_BLOCK))?,
                offset,
            },
            (size, offset) => {
                return Err(malformed(STATE, format!("nested blocks of {size:?} at offset {offset:?}")));
            }
        };
        // Finite parts can still multiply to an infinity.
        if let Some(block) = (0..blocks).find(|block| !scales.of_block(*block).is_finite()) {
            return Err(Error::NotFinite { index: block * BLOCK });
        }
        Ok(Self { dims: state.shape, codes, scales, original })
    }
}

/// As bitsandbytes' tensors, each with its suffix.
impl Serialize for Nf4Matrix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bitsandbytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Nf4Matrix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (suffixes, tensors): (Vec<String>, Vec<TensorData>) =
            Vec::<(String, TensorData)>::deserialize(deserializer)?.into_iter().unzip();
        Self::from_bitsandbytes(suffixes.iter().map(String::as_str).zip(tensors))
            .map_err(|cause| de::Error::custom(format!("an NF4 weight cannot be read: {cause}")))
    }
}

/// A part as messages name it.
fn named(suffix: &'static str) -> &'static str {
    suffix.strip_prefix('.').unwrap_or("packed data")
}

fn malformed(suffix: &'static str, cause: impl ToString) -> Error {
    Error::MalformedPart { part: named(suffix), cause: cause.to_string() }
}

struct Parts<'a>(HashMap<&'a str, TensorData>);

impl Parts<'_> {
    fn take(&mut self, suffix: &'static str) -> Result<TensorData, Error> {
        self.0.remove(suffix).ok_or(Error::MissingPart { part: named(suffix) })
    }

    /// The raw bytes, whatever their type: `bnb_4bit_quant_storage` can disguise them as floats.
    fn bytes(&mut self, suffix: &'static str, count: usize) -> Result<Vec<u8>, Error> {
        match self.take(suffix)?.as_bytes() {
            bytes if bytes.len() == count => Ok(bytes.to_vec()),
            bytes => Err(malformed(suffix, format!("it has {} bytes, not {count}", bytes.len()))),
        }
    }

    fn floats(&mut self, suffix: &'static str, count: usize) -> Result<Vec<f32>, Error> {
        let data = self.take(suffix)?;
        if !data.dtype.is_float() || data.num_elements() != count {
            let found = format!("{} of {}", data.num_elements(), data.dtype.name());
            return Err(malformed(suffix, format!("it has {found}, not {count} floats")));
        }
        let values: Vec<f32> = data.iter().collect();
        if values.iter().all(|value| value.is_finite()) {
            Ok(values)
        } else {
            Err(malformed(suffix, "it is not finite"))
        }
    }
}
