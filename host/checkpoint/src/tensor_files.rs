//! Reads a run's safetensors files back, a piece at a time, and checks what it has read.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};
use trainer_graph::{Buffer, ElementType, StateTensor, StoredTypes};

use crate::disk::{Disk, StoreError, Unusable};
use crate::tensors::{Floats, PIECE, dtype, held_type};

/// The format's own bound.
const LONGEST_HEADER: u64 = 100_000_000;

/// Puts those bytes there.
pub type WriteState<'a> = &'a dyn Fn(Buffer, &[u8]) -> io::Result<()>;

/// A file, with the hash that it must have.
pub(crate) struct TensorFile {
    pub disk: Disk,
    pub path: PathBuf,
    pub sha256: String,
}

/// The files that hold a model's weights between them, and that were intact when they were found.
pub struct WeightFiles(pub(crate) Vec<TensorFile>);

impl WeightFiles {
    pub(crate) fn if_intact(self) -> Result<Option<Self>, StoreError> {
        for TensorFile { disk, path, sha256 } in &self.0 {
            if disk.sha256(path)?.as_ref() != Some(sha256) {
                return Ok(None);
            }
        }
        Ok(Some(self))
    }

    /// They must hold exactly these tensors.
    pub fn load(&self, parts: &[StateTensor], write: WriteState) -> Result<(), Unusable> {
        load(&self.0, parts, false, write)
    }

    pub fn contents(&self) -> Result<Vec<Vec<u8>>, Unusable> {
        let read = |file: &TensorFile| file.checked(|reader| reader.take(u64::MAX));
        self.0.iter().map(read).collect()
    }
}

/// The files must hold these tensors, and others only if it `allows_others`.
pub(crate) fn load(
    files: &[TensorFile],
    parts: &[StateTensor],
    allows_others: bool,
    write: WriteState,
) -> Result<(), Unusable> {
    let (mut wanted, mut count) = (HashMap::from_iter(parts.iter().map(|it| (&*it.name, it))), 0);
    for file in files {
        count += file.checked(|reader| reader.decode(&mut wanted, write))?;
    }
    let missing = parts.iter().find(|part| wanted.contains_key(&*part.name));
    let why = match missing {
        _ if count != parts.len() && !allows_others => {
            format!("it has {count} tensors, and the model needs {}", parts.len())
        }
        Some(part) => format!("it has no `{}` of {:?}", part.name, part.shape),
        None => return Ok(()),
    };
    Err(Unusable::Unfit(format!("{}: {why}", files[0].name())))
}

impl TensorFile {
    fn name(&self) -> impl std::fmt::Display {
        self.path.file_name().unwrap_or_default().display()
    }

    fn open(&self) -> Result<Reader<'_>, Unusable> {
        let missing = || Unusable::Damaged(format!("{} is missing", self.name()));
        Ok(Reader {
            of: self,
            file: self.disk.open(&self.path)?.ok_or_else(missing)?,
            hash: Sha256::new(),
        })
    }

    /// Whatever `read` makes of a file that is damaged, that is the error.
    fn checked<T>(
        &self,
        read: impl FnOnce(&mut Reader) -> Result<T, Unusable>,
    ) -> Result<T, Unusable> {
        let mut reader = self.open()?;
        let result = read(&mut reader);
        if !matches!(result, Err(Unusable::Unread(_))) {
            while !reader.take(PIECE as u64)?.is_empty() {}
            if format!("{:x}", reader.hash.finalize()) != self.sha256 {
                return Err(Unusable::Damaged(format!(
                    "{} does not match its checksum",
                    self.name()
                )));
            }
        }
        result
    }

    /// Its tensors of 16 bits, by its header alone.
    pub fn stored_types(&self) -> Result<StoredTypes, Unusable> {
        let tensors = self.open()?.header()?;
        let types = tensors
            .tensors()
            .into_iter()
            .filter_map(|(name, it)| Some((name, float_type(it.dtype)?)));
        Ok(types.filter(|(_, element)| element.is_half()).collect())
    }
}

struct Reader<'a> {
    of: &'a TensorFile,
    file: File,
    hash: Sha256,
}

impl Reader<'_> {
    /// Fewer, if the file ends first.
    fn take(&mut self, count: u64) -> Result<Vec<u8>, Unusable> {
        let (mut bytes, mut rest) = (Vec::new(), (&self.file).take(count));
        let mut piece = || rest.by_ref().take(16 * PIECE as u64).read_to_end(&mut bytes);
        while self.of.disk.attempt("read", &self.of.path, &mut piece)? > 0 {}
        self.hash.update(&bytes);
        Ok(bytes)
    }

    fn exactly(&mut self, count: usize) -> Result<Vec<u8>, Unusable> {
        let bytes = self.take(count as u64)?;
        if bytes.len() == count { Ok(bytes) } else { Err(self.unfit("it is truncated")) }
    }

    fn unfit(&self, why: impl std::fmt::Display) -> Unusable {
        Unusable::Unfit(format!("{}: {why}", self.of.name()))
    }

    fn header(&mut self) -> Result<Metadata, Unusable> {
        let length = self.exactly(size_of::<u64>())?.try_into().map_or(0, u64::from_le_bytes);
        let json = self.take(length.min(LONGEST_HEADER))?;
        serde_json::from_slice(&json).map_err(|error| self.unfit(error))
    }

    /// Takes the tensors that it has out of `wanted`, and says how many it has in all.
    fn decode(
        &mut self,
        wanted: &mut HashMap<&str, &StateTensor>,
        write: WriteState,
    ) -> Result<usize, Unusable> {
        let header = self.header()?;
        let mut tensors = Vec::from_iter(header.tensors());
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        for (name, info) in &tensors {
            // Runs that an earlier release began hold every buffer but the counts as float32.
            let fits = |part: &&StateTensor| {
                let are_floats = float_type(info.dtype).and(float_type(held_type(part))).is_some();
                info.shape == part.shape
                    && (are_floats || info.dtype == dtype(part, Floats::AsHeld))
            };
            let part = wanted.get(&**name).copied().filter(fits);
            part.inspect(|_| _ = wanted.remove(&**name));
            let Some(part) = part.filter(|it| !it.is_alias) else {
                let (start, end) = info.data_offsets;
                (start..end)
                    .step_by(PIECE)
                    .try_for_each(|at| self.exactly(PIECE.min(end - at)).map(drop))?;
                continue;
            };
            for piece in part.buffer.pieces(PIECE) {
                let bytes = self.exactly(piece.count * info.dtype.bitsize() / 8)?;
                let held = if info.dtype == held_type(part) {
                    Some(bytes)
                } else {
                    piece.element.encode(&floats(info.dtype, &bytes))
                };
                let held =
                    held.ok_or_else(|| self.unfit(format_args!("`{name}` would be rounded")))?;
                self.of.disk.attempt("load", &self.of.path, || write(piece, &held))?;
            }
        }
        Ok(tensors.len())
    }
}

/// For the types that a device can hold.
pub fn float_type(dtype: Dtype) -> Option<ElementType> {
    match dtype {
        Dtype::F32 => Some(ElementType::Float32),
        Dtype::BF16 => Some(ElementType::BFloat16),
        Dtype::F16 => Some(ElementType::Float16),
        _ => None,
    }
}

fn floats(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    let whole = |bytes: &[u8]| match *bytes {
        [byte] => f32::from(byte),
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]) as f32,
        _ => bytes.try_into().map_or(0, i64::from_le_bytes) as f32,
    };
    let wholes = || bytes.chunks(dtype.bitsize() / 8).map(whole).collect();
    float_type(dtype).map_or_else(wholes, |element| element.decode(bytes))
}
