//! Makes a safetensors file's lengths agree with its header, so that they stop no mutant.

use serde_json::{Deserializer, Value};

const MOST_DATA: u64 = 4096;

pub fn with_true_lengths(file: &[u8]) -> Vec<u8> {
    let (mut file, rest) = (file.to_vec(), file.get(8..).unwrap_or_default());
    let mut values = Deserializer::from_slice(rest).into_iter::<Value>();
    let Some(Ok(Value::Object(header))) = values.next() else { return file };
    let padding = rest[values.byte_offset()..].iter().take_while(|&&byte| byte == b' ').count();
    let length = values.byte_offset() + padding;
    file[..8].copy_from_slice(&(length as u64).to_le_bytes());
    let end = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max();
    file.resize(8 + length + end.unwrap_or(0).min(MOST_DATA) as usize, 0);
    file
}
