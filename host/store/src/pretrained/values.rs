//! Reads the matched tensors into the state, as `f32`.

use half::{bf16, f16};
use safetensors::Dtype;

use super::Rejection;
use super::matching::{Found, Pair};
use super::reader::{PIECE, Reader};

/// Fails with the first value that cannot be a weight.
type Decode = fn(&[u8], &mut [f32]) -> Result<(), f64>;

pub(super) fn read(
    file: &Reader,
    data_start: u64,
    pairs: &[Pair],
    state: &mut [f32],
) -> Result<(), Rejection> {
    // Every type is checked before anything large is read.
    let typed = pairs.iter().map(|pair| decoder(pair).map(|decoder| (pair, decoder)));
    let mut typed = typed.collect::<Result<Vec<_>, _>>()?;
    // In the file's order, which read-ahead serves best.
    typed.sort_by_key(|(pair, _)| pair.found.stored.data_offsets);

    let mut buffer = vec![0; PIECE];
    for (Pair { found, wanted }, (width, decode)) in typed {
        let mut offset = data_start + found.stored.data_offsets.0;
        for values in state[wanted.range()].chunks_mut(PIECE / width) {
            let bytes = &mut buffer[..values.len() * width];
            file.fill(bytes, offset)?;
            decode(bytes, values).map_err(|value| unusable(found.name, value))?;
            offset += bytes.len() as u64;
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
    let dtype = stored.known_dtype().ok_or_else(refuse)?;
    let decode: Decode = match dtype {
        Dtype::F32 => |from, to| convert(from, to, f32::from_le_bytes),
        Dtype::F16 => |from, to| convert(from, to, f16::from_le_bytes),
        Dtype::BF16 => |from, to| convert(from, to, bf16::from_le_bytes),
        Dtype::F64 => |from, to| convert(from, to, f64::from_le_bytes),
        // Integer weights are quantised, and mean nothing without their scales.
        _ if !pair.wanted.counter => return Err(refuse()),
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
