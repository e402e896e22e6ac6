use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use burn::tensor::TensorData;
use safetensors::tensor::TensorView;

use crate::{Error, stored_type};

/// Writes `tensors` as a safetensors file that PyTorch's loaders accept.
pub fn write(path: &Path, tensors: &[(String, TensorData)]) -> Result<(), Error> {
    let unwritable = |error| Error::Write { path: path.into(), source: io::Error::other(error) };
    let mut views = Vec::new();
    for (name, data) in tensors {
        let dtype = stored_type(path, name, data.dtype)?;
        views.push((name, TensorView::new(dtype, data.shape.to_vec(), data.as_bytes()).map_err(unwritable)?));
    }
    let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    replace(path, |temporary| {
        // This streams the tensors, and puts a private file of its own in the temporary one's place.
        let permissions = temporary.metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(notes), temporary).map_err(io::Error::other)?;
        fs::set_permissions(temporary, permissions)
    })
}

/// Replaces the file at `path` in one step: a reader, or a crash, sees the old bytes or the new ones.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    replace(path, |temporary| fs::write(temporary, bytes))
}

fn replace(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        // A temporary file is private by default; this one should follow the umask.
        if let Some(usual) = platform::files::usual_permissions() {
            builder.permissions(usual);
        }
        let temporary = builder.tempfile_in(folder)?.into_temp_path();
        fill(&temporary)?;
        File::options().write(true).open(&temporary)?.sync_all()?;
        temporary.persist(path)?;
        Ok(())
    };
    attempt().map_err(|source| Error::Write { path: path.into(), source })
}
