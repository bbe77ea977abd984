//! The header of a `.npy` file, and its kinds of element.
//!
//! The crates for this format parse all of Python's literals, and need a C compiler for Wasm.

use std::io::Read;

use trainer_sdk::prelude::*;

pub const MAGIC: &[u8] = b"\x93NUMPY";
const LONGEST_HEADER: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
    /// UTF-32, padded with zeros.
    Text,
    Bytes,
}

/// How one element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    pub kind: Kind,
    pub bytes: usize,
    pub is_big_endian: bool,
}

impl Encoding {
    /// From NumPy's own description, such as `<f4`.
    pub fn parse(description: &str) -> Result<Self> {
        let code = description.trim_start_matches(['<', '>', '|', '=']);
        let (letter, size) = code.split_at_checked(1).unwrap_or_default();
        let (kind, bytes) = match (letter, size.parse::<u16>().map(usize::from)) {
            ("b", Ok(1)) => (Kind::Unsigned, 1),
            ("u", Ok(size @ (1 | 2 | 4 | 8))) => (Kind::Unsigned, size),
            ("i", Ok(size @ (1 | 2 | 4 | 8))) => (Kind::Signed, size),
            ("f", Ok(size @ (2 | 4 | 8))) => (Kind::Float, size),
            ("U", Ok(size @ 1..)) => (Kind::Text, 4 * size),
            ("S", Ok(size @ 1..)) => (Kind::Bytes, size),
            ("O", _) => {
                bail!("it holds pickled Python objects; save it with a dtype of numbers or of text")
            }
            _ => bail!(
                "its dtype `{}` is not one of real numbers or of text",
                crate::excerpt(description)
            ),
        };
        Ok(Self { kind, bytes, is_big_endian: description.starts_with('>') })
    }

    pub fn is_whole(self) -> bool {
        matches!(self.kind, Kind::Unsigned | Kind::Signed)
    }

    /// What a tensor of these has; `None` for text.
    pub fn dtype(self) -> Option<DType> {
        match self.kind {
            Kind::Unsigned if self.bytes == 1 => Some(DType::Uint8),
            Kind::Unsigned | Kind::Signed => Some(DType::Int64),
            Kind::Float => Some(DType::Float32),
            Kind::Text | Kind::Bytes => None,
        }
    }

    fn bits(self, element: &[u8]) -> u64 {
        let join = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        if self.is_big_endian {
            element.iter().fold(0, join)
        } else {
            element.iter().rfold(0, join)
        }
    }

    /// Elements that are whole numbers. One that is too large for an i64 becomes the largest.
    pub fn integers(self, bytes: &[u8]) -> impl Iterator<Item = i64> {
        let unused = 64 - 8 * self.bytes as u32;
        bytes.chunks_exact(self.bytes).map(move |element| match self.kind {
            Kind::Signed => ((self.bits(element) << unused) as i64) >> unused,
            _ => self.bits(element).try_into().unwrap_or(i64::MAX),
        })
    }

    fn float(self, element: &[u8]) -> f64 {
        match (self.bytes, self.bits(element)) {
            (2, bits) => half::f16::from_bits(bits as u16).into(),
            (4, bits) => f32::from_bits(bits as u32).into(),
            (_, bits) => f64::from_bits(bits),
        }
    }

    /// Elements that are numbers, as a tensor of [`dtype`](Self::dtype).
    pub fn tensor(self, shape: &[usize], bytes: Vec<u8>) -> Result<Tensor> {
        let floats: Vec<_> = match (self.dtype(), self.bytes, self.is_big_endian) {
            (None, ..) => bail!("it holds text, not numbers"),
            (Some(DType::Uint8), ..) => return Tensor::new(shape, bytes),
            (Some(DType::Int64), ..) => return Tensor::new(shape, self.integers(&bytes).collect()),
            (_, 4, false) => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            _ => bytes.chunks_exact(self.bytes).map(|element| self.float(element) as f32).collect(),
        };
        if let Some(at) = floats.iter().position(|value| !value.is_finite()) {
            bail!(
                "element {at} is {}, which is not a finite float32",
                self.text(&bytes[at * self.bytes..][..self.bytes])
            );
        }
        Tensor::new(shape, floats)
    }

    /// One element of any kind, written out.
    pub fn text(self, element: &[u8]) -> String {
        let text = match self.kind {
            Kind::Unsigned | Kind::Signed => {
                self.integers(element).map(|it| it.to_string()).collect()
            }
            Kind::Float => format!("{:?}", self.float(element)),
            Kind::Bytes => String::from_utf8_lossy(element).into_owned(),
            Kind::Text => {
                let points =
                    element.chunks_exact(4).map(|point| char::from_u32(self.bits(point) as u32));
                points.map(|point| point.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
            }
        };
        text.trim_end_matches('\0').to_owned()
    }
}

#[derive(Debug, PartialEq)]
pub struct Header {
    pub encoding: Encoding,
    pub shape: Vec<u64>,
    /// The first axis varies fastest.
    pub is_fortran: bool,
    /// Where the elements start, and how many bytes they take.
    pub start: u64,
    pub bytes: u64,
}

#[derive(Deserialize)]
struct Dictionary {
    descr: serde_json::Value,
    fortran_order: bool,
    shape: Vec<u64>,
}

impl Header {
    /// Reads the start of an array that has `size` bytes in all.
    pub fn read(file: &mut impl Read, size: u64) -> Result<Self> {
        let mut take = |count: usize| -> Result<Vec<u8>> {
            let mut bytes = Vec::new();
            file.take(count as u64).read_to_end(&mut bytes)?;
            ensure!(bytes.len() == count, "it is not a .npy array: it ends within the header");
            Ok(bytes)
        };
        let width = match take(8)?.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            _ => bail!("it is not a .npy array"),
        };
        let length =
            take(width)?.iter().rfold(0, |length: u32, &byte| length << 8 | u32::from(byte));
        ensure!(length <= LONGEST_HEADER, "its header claims {length} bytes");
        let dictionary =
            serde_json::from_str(&as_json(&String::from_utf8_lossy(&take(length as usize)?)));
        let Dictionary { descr, fortran_order, shape } =
            dictionary.map_err(|error| Error::from(error).at("its header is damaged"))?;
        let Some(description) = descr.as_str() else {
            bail!("it is a structured array; save each of its fields as an array")
        };

        let (encoding, start) =
            (Encoding::parse(description)?, 8 + width as u64 + u64::from(length));
        let bytes =
            shape.iter().fold(encoding.bytes as u64, |bytes, &size| bytes.saturating_mul(size));
        let needed = start.saturating_add(bytes);
        ensure!(
            needed <= size,
            "it is truncated: it has {size} bytes, and {shape:?} needs {needed}"
        );
        ensure!(
            needed == size,
            "it has {size} bytes, and its array only {needed}; were several saved to one file?"
        );
        Ok(Self { encoding, shape, is_fortran: fortran_order, start, bytes })
    }
}

/// The header is a Python dictionary of a string, a boolean and a tuple.
fn as_json(python: &str) -> String {
    let compact: String = python.chars().filter(|c| !c.is_whitespace()).collect();
    let changes = [
        ("'", "\""),
        ("True", "true"),
        ("False", "false"),
        ("L", ""),
        ("(", "["),
        (")", "]"),
        (",]", "]"),
        (",}", "}"),
    ];
    changes.iter().fold(compact, |text, (from, to)| text.replace(from, to))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(dictionary: &str, data: usize) -> Vec<u8> {
        let length = (dictionary.len() as u16).to_le_bytes();
        [MAGIC, &[1, 0], &length, dictionary.as_bytes(), &vec![0; data]].concat()
    }

    fn read(bytes: &[u8]) -> Result<Header> {
        Header::read(&mut &bytes[..], bytes.len() as u64)
    }

    #[test]
    fn headers_round_trip_and_damaged_ones_fail_or_still_fit_the_file() {
        for seed in 0..3000 {
            let mut random = Key(seed).stream();
            let shape: Vec<_> = (0..random.below(4)).map(|_| random.below(6)).collect();
            let (description, width) =
                [("<f4", 4), (">i8", 8), ("|u1", 1), ("<U3", 12)][random.below(4) as usize];
            let tuple: String = shape.iter().map(|size| format!("{size}, ")).collect();
            let order = if seed % 2 == 1 { "True" } else { "False" };
            let dictionary = format!(
                "{{'descr': '{description}', 'fortran_order': {order}, 'shape': ({tuple}), }}  \n"
            );
            let mut bytes = file(&dictionary, width * shape.iter().product::<u64>() as usize);
            let header = read(&bytes).unwrap();
            assert_eq!(
                (header.shape, header.encoding.bytes, header.is_fortran),
                (shape, width, seed % 2 == 1)
            );

            let at = random.below(header.start) as usize;
            bytes[at] = b"0159,() '<fU\xff"[random.below(13) as usize];
            if let Ok(Header { encoding, shape, start, .. }) = read(&bytes) {
                assert_eq!(
                    start + encoding.bytes as u64 * shape.iter().product::<u64>(),
                    bytes.len() as u64
                );
            }
        }
    }

    #[test]
    fn whole_numbers_keep_their_sign_in_either_byte_order() {
        let integers = |description, bytes: &[u8]| {
            Encoding::parse(description).unwrap().integers(bytes).collect::<Vec<_>>()
        };
        assert_eq!(integers("<i2", &[0xfe, 0xff, 1, 2]), [-2, 513]);
        assert_eq!(integers(">u2", &[0xff, 0xfe, 1, 2]), [65534, 258]);
        assert_eq!(integers("<u8", &[0xff; 8]), [i64::MAX]);
    }
}
