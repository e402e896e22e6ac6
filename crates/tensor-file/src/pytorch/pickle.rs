//! As much of Python's pickle as a dictionary of tensors needs. Nothing in the file is ever run.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;

use burn::tensor::DType;

use super::{Bytes, View, damaged};

/// A tensor's arguments nest this deep. The limit keeps a damaged file from exhausting the stack.
const MAX_DEPTH: usize = 3;
/// The memo repeats a value for two bytes, so whatever is copied from it must be small.
const MAX_TUPLE_ITEMS: usize = 16;
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Clone)]
enum Value {
    /// Whatever makes no difference to a tensor, such as `requires_grad`.
    Other,
    Number(u64),
    Text(Rc<str>),
    Tuple(Rc<[Value]>, usize),
    Tensor(Rc<View>),
    Dictionary(Rc<BTreeMap<String, Value>>),
}

fn unexpected() -> io::Error {
    damaged("it does not hold just a dictionary of tensors")
}

fn tuple(values: Vec<Value>) -> io::Result<Value> {
    let depth = |value: &Value| if let Value::Tuple(_, depth) = value { depth + 1 } else { 1 };
    let depth = values.iter().map(depth).max().unwrap_or(1);
    if depth > MAX_DEPTH || values.len() > MAX_TUPLE_ITEMS {
        Err(unexpected())
    } else {
        Ok(Value::Tuple(values.into(), depth))
    }
}

fn numbers(values: &[Value]) -> io::Result<Vec<usize>> {
    let number = |value: &Value| {
        if let Value::Number(number) = value { Ok(*number as usize) } else { Err(unexpected()) }
    };
    values.iter().map(number).collect()
}

fn element_type(storage: &str) -> io::Result<DType> {
    Ok(match storage {
        "torch.DoubleStorage" => DType::F64,
        "torch.FloatStorage" => DType::F32,
        "torch.BFloat16Storage" => DType::BF16,
        "torch.HalfStorage" => DType::F16,
        "torch.LongStorage" => DType::I64,
        "torch.IntStorage" => DType::I32,
        "torch.CharStorage" => DType::I8,
        "torch.ByteStorage" => DType::U8,
        other => return Err(damaged(format!("it has a tensor of {other}"))),
    })
}

fn call(function: &str, arguments: &[Value]) -> io::Result<Value> {
    use Value::{Number, Text, Tuple};
    match (function, arguments) {
        ("collections.OrderedDict", []) => Ok(Value::Dictionary(Rc::default())),
        ("torch._utils._rebuild_parameter", [tensor @ Value::Tensor(_), ..]) => Ok(tensor.clone()),
        (
            "torch._utils._rebuild_tensor_v2",
            [Tuple(storage, _), Number(offset), Tuple(shape, _), Tuple(strides, _), ..],
        ) => {
            let [_, Text(kind), Text(key), ..] = &storage[..] else { return Err(unexpected()) };
            let (dtype, shape, strides) = (element_type(kind)?, numbers(shape)?, numbers(strides)?);
            Ok(Value::Tensor(Rc::new(View {
                storage: format!("data/{key}"),
                dtype,
                offset: *offset as usize,
                shape,
                strides,
            })))
        }
        _ => Err(damaged(format!("it asks for `{function}` to be run"))),
    }
}

#[derive(Default)]
struct Unpickler {
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: HashMap<u64, Value>,
}

impl Unpickler {
    fn pop(&mut self, count: usize) -> io::Result<Vec<Value>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(unexpected)?))
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<Value>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop(count.ok_or_else(unexpected)?)
    }

    /// Adds keys and values to the dictionary on top. Of any value but a tensor, only the fact is kept.
    fn set_items(&mut self, items: &[Value]) -> io::Result<()> {
        let Some(Value::Dictionary(dictionary)) = self.stack.last_mut() else { return Err(unexpected()) };
        for pair in items.chunks(2) {
            let [Value::Text(key), value] = pair else { return Err(unexpected()) };
            let value = if matches!(value, Value::Tensor(_)) { value.clone() } else { Value::Other };
            Rc::make_mut(dictionary).insert(key.to_string(), value);
        }
        Ok(())
    }

    /// Carries out one instruction of protocol 2, and returns what it leaves on the stack.
    fn step(&mut self, code: u8, bytes: &mut Bytes<'_>) -> io::Result<Option<Value>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut sized = |width| bytes.number(width).and_then(|length| bytes.take(length));
        let value = match code {
            b'X' => Value::Text(text(sized(4)?).into()),
            0x8a => {
                Value::Number(sized(1)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
            }
            b'K' => Value::Number(bytes.number(1)?),
            b'M' => Value::Number(bytes.number(2)?),
            b'J' => Value::Number(bytes.number(4)?),
            b'c' => Value::Text(format!("{}.{}", text(bytes.line()?), text(bytes.line()?)).into()),
            b'N' | 0x88 | 0x89 => Value::Other,
            b'}' => Value::Dictionary(Rc::default()),
            b')' => tuple(Vec::new())?,
            b't' => tuple(self.pop_to_mark()?)?,
            0x85..=0x87 => tuple(self.pop(usize::from(code - 0x84))?)?,
            b'h' | b'j' => self
                .memo
                .get(&bytes.number(if code == b'h' { 1 } else { 4 })?)
                .ok_or_else(unexpected)?
                .clone(),
            b'R' => match &self.pop(2)?[..] {
                [Value::Text(function), Value::Tuple(arguments, _)] => call(function, arguments)?,
                _ => return Err(unexpected()),
            },
            _ => return self.rearrange(code, bytes).map(|()| None),
        };
        if matches!(&value, Value::Text(text) if text.len() > MAX_TEXT_BYTES) {
            return Err(damaged(format!("a name in it is longer than {MAX_TEXT_BYTES} bytes")));
        }
        Ok(Some(value))
    }

    /// The instructions that make no value.
    fn rearrange(&mut self, code: u8, bytes: &mut Bytes<'_>) -> io::Result<()> {
        match code {
            0x80 => drop(bytes.number(1)?),
            b'(' => self.marks.push(self.stack.len()),
            // A storage stays as the tuple that names it.
            b'Q' => {}
            b'b' => drop(self.pop(1)?),
            b's' => self.pop(2).and_then(|items| self.set_items(&items))?,
            b'u' => self.pop_to_mark().and_then(|items| self.set_items(&items))?,
            b'q' | b'r' => {
                // Sharing a dictionary would make each later addition copy it.
                let top = match self.stack.last().ok_or_else(unexpected)? {
                    Value::Dictionary(_) => Value::Other,
                    top => top.clone(),
                };
                self.memo.insert(bytes.number(if code == b'q' { 1 } else { 4 })?, top);
            }
            _ => return Err(unexpected()),
        }
        Ok(())
    }
}

pub(super) fn tensors(pickle: &[u8]) -> io::Result<BTreeMap<String, View>> {
    let (mut machine, mut bytes) = (Unpickler::default(), Bytes(pickle));
    while !bytes.0.starts_with(b".") {
        let value = machine.step(bytes.take(1)?[0], &mut bytes)?;
        machine.stack.extend(value);
    }
    let [Value::Dictionary(dictionary)] = &machine.stack[..] else { return Err(unexpected()) };
    let tensor = |(name, value): (&String, &Value)| match value {
        Value::Tensor(view) => Ok((name.clone(), View::clone(view))),
        _ => Err(unexpected()),
    };
    dictionary.iter().map(tensor).collect()
}
