//! What a file is, when it cannot be read. Its first bytes decide, since extensions lie.

use super::Rejection;

/// Enough for every signature here.
pub(super) const START_BYTES: u64 = 4096;

/// A format's name, and the way from it to one that is read.
type Format = (&'static str, &'static str);

pub(super) const NEITHER: &str = "not safetensors or a torch.save file";

/// An error that names the format, if it is a known one.
pub(super) fn foreign(start: &[u8]) -> Option<Rejection> {
    let (name, advice) = binary(start).or_else(|| text(start))?;
    let why = format!("it is {name}, {NEITHER}");
    Some(Rejection::new(why).with_lines([advice.to_owned()]))
}

fn binary(start: &[u8]) -> Option<Format> {
    Some(match start {
        [] => ("an empty file", "Download or save it again."),
        [b'P', b'K', 3, 4, ..] => zip(start),
        [0x80, 2..=5, ..] => (
            "a Python pickle",
            "If you trust the file, load it in Python, and torch.save a dict of its tensors.",
        ),
        _ if start.starts_with(b"\x93NUMPY") => (
            "a NumPy .npy array",
            "Convert it: safetensors.numpy.save_file({NAME: numpy.load(OLD)}, NEW)",
        ),
        _ if start.starts_with(b"\x89HDF\r\n\x1a\n") => (
            "an HDF5 file",
            "Read it with h5py, and save the arrays with safetensors.numpy.save_file.",
        ),
        _ if start.starts_with(b"GGUF") => (
            "a GGUF file",
            "Use the weights that it was made from, or dequantize it with the gguf package.",
        ),
        [0x1f, 0x8b, ..] => ("a gzip file", "Unpack it with gunzip."),
        _ if start.get(257..262) == Some(b"ustar") => (
            "a tar archive",
            "Unpack it. If it is from PyTorch 0.1 and you trust it: \
             torch.save(torch.load(OLD, \"cpu\", weights_only=False), NEW)",
        ),
        // Protocol buffers have no signature: this is the IR version, then another field's tag.
        [0x08, 1..=31, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => (
            "an ONNX model",
            "Save the arrays of onnx.load(OLD).graph.initializer with safetensors.numpy.save_file.",
        ),
        _ => return None,
    })
}

/// Its name tells who wrote the archive.
pub(super) fn first_zip_entry(start: &[u8]) -> Option<&[u8]> {
    let [low, high, _, _, rest @ ..] = start.strip_prefix(b"PK\x03\x04")?.get(22..)? else {
        return None;
    };
    rest.get(..usize::from(u16::from_le_bytes([*low, *high])))
}

fn zip(start: &[u8]) -> Format {
    match first_zip_entry(start) {
        Some(name) if name.ends_with(b".npy") => (
            "a NumPy .npz archive",
            "Convert it: safetensors.numpy.save_file(dict(numpy.load(OLD)), NEW)",
        ),
        _ => ("a zip archive", "Unpack it, or load it where it was made and save safetensors."),
    }
}

fn text(start: &[u8]) -> Option<Format> {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let is_json = text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    if text.starts_with("version https://git-lfs") {
        Some(("a Git LFS pointer", "Fetch the file itself with `git lfs pull`."))
    } else if text.starts_with('<') && (text.contains("<html") || text.contains("<!doctype html")) {
        Some(("an HTML page", "Download it again, by a link to the raw file."))
    } else if is_json {
        Some(("a JSON file", "Give the path of the weights themselves."))
    } else {
        None
    }
}
