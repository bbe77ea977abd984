//! Reading a small file that a user has named.

use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::limits::Time;
use crate::text::nearest;
use crate::watch::blocking;

/// Reads a whole file of at most `most` bytes.
pub fn read_file(path: &Path, most: u64, limit: Time) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    blocking(format!("reading {}", path.display()), limit, || {
        let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
        read.map_err(|error| explain(path, &error))
    })?;
    if bytes.len() as u64 > most {
        return Err(format!("it is larger than {} MiB", most >> 20));
    }
    Ok(bytes)
}

pub const NOT_FOUND: &str = "no such file or folder";

/// Why a path cannot be opened, with the closest name in its folder if it does not exist.
pub fn explain(path: &Path, error: &std::io::Error) -> String {
    if error.kind() != std::io::ErrorKind::NotFound {
        return error.to_string();
    }
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(10_000);
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let wanted = path.file_name().unwrap_or_default().to_string_lossy();
    match nearest(&wanted, names.iter().map(String::as_str)).filter(|near| *near != wanted) {
        Some(near) => format!("{NOT_FOUND} (did you mean `{near}`?)"),
        None => NOT_FOUND.into(),
    }
}
