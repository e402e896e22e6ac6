//! Arrow's files and streams, which `save_to_disk` and Feather write.

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, RecordBatch, downcast_dictionary_array, downcast_integer_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field};
use serde_json::{Map, Value};

use super::guard::guarded;
use super::{Body, RawRow, Reader};
use crate::{DataError, Result, literal};

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

pub(super) struct Rows {
    path: PathBuf,
    /// Shares its position with the file that `batches` reads.
    file: File,
    batches: Batches,
    batch: Option<RecordBatch>,
    /// The next row of `batch`.
    next: usize,
    read: u64,
}

impl Rows {
    pub fn of_file(path: &Path, file: File) -> Result<Self> {
        Self::new(path, file, |file| Ok(Box::new(FileReader::try_new_buffered(file, None)?)))
    }

    pub fn of_stream(path: &Path, file: File) -> Result<Self> {
        Self::new(path, file, |file| Ok(Box::new(StreamReader::try_new_buffered(file, None)?)))
    }

    fn new(path: &Path, file: File, open: fn(File) -> Result<Batches, ArrowError>) -> Result<Self> {
        let copy = file.try_clone().map_err(DataError::io(path))?;
        let batches = guarded(path, || open(copy))?;
        Ok(Self { path: path.into(), file, batches, batch: None, next: 0, read: 0 })
    }
}

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let batch = loop {
            match &self.batch {
                Some(batch) if self.next < batch.num_rows() => break batch,
                _ => (self.batch, self.next) = (guarded(&self.path, || self.batches.next().transpose())?, 0),
            }
            if self.batch.is_none() {
                return Ok(None);
            }
        };
        let mut size = 0;
        let cells = batch.schema_ref().fields().iter().zip(batch.columns());
        let cells = cells
            .map(|(field, column)| Ok((field.name().clone(), json(column, self.next, field, &mut size)?)));
        let body = guarded(&self.path, || Ok::<_, ArrowError>(cells.collect::<Result<_, String>>()))?;
        (self.next, self.read) = (self.next + 1, self.read + 1);
        Ok(Some(RawRow::new(self.read, size, body.map(Body::Cells))))
    }

    fn position(&self) -> u64 {
        std::io::Seek::stream_position(&mut &self.file).unwrap_or(0)
    }
}

fn json(array: &dyn Array, at: usize, field: &Field, size: &mut usize) -> Result<Value, String> {
    *size += size_of::<u64>();
    if *size > super::MAX_ROW_BYTES {
        return Err(super::too_large());
    }
    let text = |text: &str, size: &mut usize| {
        *size += text.len();
        if field.extension_type_name() == Some("arrow.json") {
            literal::typed_json(text)
        } else {
            Ok(text.into())
        }
    };
    let list = |items: ArrayRef, item: &Field, size: &mut usize| {
        (0..items.len()).map(|at| json(&items, at, item, size)).collect::<Result<Value, _>>()
    };
    Ok(match array.data_type() {
        _ if array.is_null(at) => Value::Null,
        DataType::Null => Value::Null,
        DataType::Utf8 => text(array.as_string::<i32>().value(at), size)?,
        DataType::LargeUtf8 => text(array.as_string::<i64>().value(at), size)?,
        DataType::Utf8View => text(array.as_string_view().value(at), size)?,
        DataType::Binary => literal::bytes(array.as_binary::<i32>().value(at)),
        DataType::LargeBinary => literal::bytes(array.as_binary::<i64>().value(at)),
        DataType::Boolean => array.as_boolean().value(at).into(),
        DataType::Float16 => literal::single(array.as_primitive::<Float16Type>().value(at).into()),
        DataType::Float32 => literal::single(array.as_primitive::<Float32Type>().value(at)),
        DataType::Float64 => array.as_primitive::<Float64Type>().value(at).into(),
        DataType::List(item) => list(array.as_list::<i32>().value(at), item, size)?,
        DataType::LargeList(item) => list(array.as_list::<i64>().value(at), item, size)?,
        DataType::FixedSizeList(item, _) => list(array.as_fixed_size_list().value(at), item, size)?,
        // As in Parquet, a struct's nulls stand for keys that this row lacks.
        DataType::Struct(fields) => {
            let present =
                fields.iter().zip(array.as_struct().columns()).filter(|(_, column)| column.is_valid(at));
            let entries =
                present.map(|(field, column)| Ok((field.name().clone(), json(column, at, field, size)?)));
            let mut entries = entries.collect::<Result<Map<_, _>, String>>()?;
            entries.retain(|_, value| !value.is_null());
            entries.into()
        }
        DataType::Dictionary(..) => downcast_dictionary_array!(
            array => array.key(at).map_or(Ok(Value::Null), |key| json(array.values(), key, field, size))?,
            _ => Value::Null
        ),
        // Times, maps and the like are harmless until they are read as text.
        _ => downcast_integer_array!(array => array.value(at).into(), _ => literal::opaque()),
    })
}
