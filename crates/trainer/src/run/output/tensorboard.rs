//! TensorBoard's event files, for scalars alone: a few protobuf fields inside TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::now;
use crate::Result;
use crate::error::AtPath;
use crate::run::names::tag;

pub(super) const FOLDER: &str = "tensorboard";

pub(super) struct Board {
    path: PathBuf,
    file: File,
}

fn varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A field that holds a string or a message.
fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    let mut out = vec![field << 3 | 2];
    varint(bytes.len() as u64, &mut out);
    out.extend(bytes);
    out
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl Board {
    /// Starts the file of the run in `run_folder` afresh. Runs that share `place` get one each.
    pub fn create(place: &Path, run_folder: &Path) -> Result<Self> {
        fs::create_dir_all(place).at(place)?;
        let run = if place.starts_with(run_folder) {
            PathBuf::new()
        } else {
            run_folder.canonicalize().at(run_folder)?
        };
        let path = place.join(format!(
            "events.out.tfevents.temper-{:08x}",
            crc32c::crc32c(run.as_os_str().as_encoded_bytes())
        ));
        let mut board = Self { file: File::create(&path).at(&path)?, path };
        board.event(0, &nested(3, b"brain.Event:2"))?;
        Ok(board)
    }

    /// Adds a line of `metrics.jsonl`, under the tags that transformers gives its numbers.
    pub fn add(&mut self, line: &Value) -> Result<()> {
        let mut summary = Vec::new();
        for (name, value) in line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
            let Some(number) = value.as_f64() else { continue };
            let simple_value = [&[2 << 3 | 5], &(number as f32).to_le_bytes()[..]].concat();
            summary.extend(nested(1, &[nested(1, tag(name).as_bytes()), simple_value].concat()));
        }
        self.event(line["step"].as_u64().unwrap_or(0), &nested(5, &summary))
    }

    fn event(&mut self, step: u64, contents: &[u8]) -> Result<()> {
        // Field 1 is the time, as a double, and field 2 the step.
        let mut event = [&[1 << 3 | 1], &now().to_le_bytes()[..], &[2 << 3]].concat();
        varint(step, &mut event);
        event.extend(contents);
        let length = (event.len() as u64).to_le_bytes();
        self.file
            .write_all(&[&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat())
            .at(&self.path)
    }
}
