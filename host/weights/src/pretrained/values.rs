//! Reads the matched tensors as `f32`, a storage at a time.

use half::{bf16, f16};
use safetensors::Dtype;
use trainer_core::attributes::SavedType;
use trainer_core::graph::{Init, Variable, VariableKind};
use trainer_graph::Slot;

use super::matching::{Found, Pair};
use super::reader::{PIECE, Reader};
use super::stored::{Span, known_dtype};
use super::walk::Walk;
use super::{Rejection, Take};

/// Fails with the first value that cannot be a weight.
type Decode = fn(&[u8], &mut [f32]) -> Result<(), f64>;

/// A tensor on its way from a storage to its variable.
struct Transfer<'a> {
    name: &'a str,
    storage: Span,
    walk: Walk,
    width: usize,
    decode: Decode,
    slot: &'a Slot,
    values: Vec<f32>,
}

impl<'a> Transfer<'a> {
    fn new(pair: &Pair<'a>) -> Result<Self, Rejection> {
        let Found { name, stored } = pair.found;
        let refuse = |what: &str| Rejection::new(format_args!("`{name}` is {what}"));
        let view =
            stored.view.as_ref().map_err(|it| refuse(&format!("{it}, not a plain tensor")))?;
        let (width, decode) = decoder(pair)?;
        let walk = Walk::new(&stored.shape, view)
            .ok_or_else(|| refuse("a view whose rows overlap; save its .contiguous()"))?;
        Ok(Self {
            name,
            storage: view.storage,
            walk,
            width,
            decode,
            slot: pair.wanted,
            values: Vec::new(),
        })
    }

    /// `piece` is the next one of the storage, and starts at its byte `start`.
    fn take_from(&mut self, piece: &[u8], start: usize) -> Result<(), Rejection> {
        let (values, width) = (&mut self.values, self.width);
        while let Some((from, to)) = self.walk.next_before((start + piece.len()) / width) {
            let bytes = &piece[from * width - start..][..to.len() * width];
            (self.decode)(bytes, &mut values[to]).map_err(|value| unusable(self.name, value))?;
        }
        Ok(())
    }
}

pub(super) fn read(files: &[Reader], pairs: &[Pair], take: Take) -> Result<(), Rejection> {
    // Every type is checked before anything large is read.
    let mut transfers = pairs.iter().map(Transfer::new).collect::<Result<Vec<_>, _>>()?;
    // In the file's order, which read-ahead serves best.
    transfers.sort_by_key(|transfer| transfer.storage);

    let (mut buffer, mut reached) = (vec![0; PIECE], (0, 0));
    for sharing in transfers.chunk_by_mut(|a, b| a.storage == b.storage) {
        let Transfer { name, storage: Span { file, start, length, crc }, .. } = sharing[0];
        // Otherwise a small file could have its bytes read over and over.
        if (file, start) < reached {
            return Err(Rejection::damaged(format_args!("`{name}` overlaps another storage")));
        }
        reached = (file, start + length);
        sharing.iter_mut().for_each(|it| it.values = vec![0.0; it.slot.buffer.count]);
        let mut checksum = crc32fast::Hasher::new();
        for done in (0..length as usize).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(length as usize - done)];
            files[file].fill(piece, start + done as u64)?;
            checksum.update(piece);
            sharing.iter_mut().try_for_each(|transfer| transfer.take_from(piece, done))?;
        }
        if crc.is_some_and(|crc| crc != checksum.finalize()) {
            return Err(Rejection::wrong_checksum(name));
        }
        for Transfer { name, slot, values, .. } in sharing {
            let unheld = |error| Rejection::new(format_args!("`{name}`: {error}"));
            take(slot, &std::mem::take(values)).map_err(unheld)?;
        }
    }
    Ok(())
}

/// The bytes that one value takes, and how to read them.
fn decoder(pair: &Pair) -> Result<(usize, Decode), Rejection> {
    let Found { name, stored } = pair.found;
    let refuse = || {
        let dtype = &stored.dtype;
        Rejection::new(format_args!("`{name}` is {dtype}; weights must be F32, F16, BF16 or F64"))
    };
    let dtype = known_dtype(&stored.dtype).ok_or_else(refuse)?;
    let Variable { kind, init, .. } = &pair.wanted.variable;
    let is_whole = pair.wanted.counter || pair.wanted.attributes.dtype != SavedType::Float32;
    let is_state = is_whole || *kind != VariableKind::Parameter && !is_fractional(init);
    let decode: Decode = match dtype {
        Dtype::F32 => |from, to| convert(from, to, f32::from_le_bytes),
        Dtype::F16 => |from, to| convert(from, to, f16::from_le_bytes),
        Dtype::BF16 => |from, to| convert(from, to, bf16::from_le_bytes),
        Dtype::F64 => |from, to| convert(from, to, f64::from_le_bytes),
        Dtype::BOOL if is_state => {
            |from, to| convert(from, to, |[byte]: [u8; 1]| u8::from(byte != 0))
        }
        // Integer weights are quantized, and mean nothing without their scales.
        _ if !is_state => return Err(refuse()),
        Dtype::I64 => |from, to| convert(from, to, |bytes| i64::from_le_bytes(bytes) as f64),
        Dtype::U64 => |from, to| convert(from, to, |bytes| u64::from_le_bytes(bytes) as f64),
        Dtype::I32 => |from, to| convert(from, to, i32::from_le_bytes),
        Dtype::U32 => |from, to| convert(from, to, u32::from_le_bytes),
        Dtype::I16 => |from, to| convert(from, to, i16::from_le_bytes),
        Dtype::U16 => |from, to| convert(from, to, u16::from_le_bytes),
        Dtype::I8 => |from, to| convert(from, to, i8::from_le_bytes),
        Dtype::U8 => |from, to| convert(from, to, u8::from_le_bytes),
        _ => return Err(refuse()),
    };
    Ok((dtype.bitsize() / 8, decode))
}

/// Whether a variable starts with values that are not whole numbers, as a weight does.
fn is_fractional(init: &Init) -> bool {
    match init {
        Init::Values(values) => values.iter().any(|value| value.fract() != 0.0),
        Init::Constant(value) => value.fract() != 0.0,
        _ => true,
    }
}

/// A stored infinity passes, since masks hold them; one made by narrowing does not.
fn convert<const WIDTH: usize, T: Into<f64>>(
    bytes: &[u8],
    values: &mut [f32],
    parse: impl Fn([u8; WIDTH]) -> T,
) -> Result<(), f64> {
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks::<WIDTH>().0) {
        let wide: f64 = parse(*bytes).into();
        *value = wide as f32;
        if !value.is_finite() && !wide.is_infinite() {
            return Err(wide);
        }
    }
    Ok(())
}

fn unusable(name: &str, value: f64) -> Rejection {
    if value.is_nan() {
        Rejection::new(format_args!("`{name}` holds NaN"))
    } else {
        Rejection::new(format_args!("`{name}` holds {value:e}, which is too large for f32"))
    }
}
