//! The parts of TensorBoard's protocol buffers that are written, and the framing of its files.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

pub const FILE_VERSION: &str = "brain.Event:2";
pub const SESSION_START: i32 = 1;
pub const STATUS_SUCCESS: i32 = 1;

#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(double, tag = "1")]
    pub wall_time: f64,
    #[prost(int64, tag = "2")]
    pub step: i64,
    #[prost(oneof = "Content", tags = "3, 5, 7")]
    pub content: Option<Content>,
}

impl Record {
    /// Its length and then its bytes, each with a checksum after it.
    pub fn append_to(&self, file: &mut Vec<u8>) {
        let bytes = self.encode_to_vec();
        for part in [&(bytes.len() as u64).to_le_bytes()[..], &bytes] {
            let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            file.extend_from_slice(part);
            file.extend_from_slice(&masked.to_le_bytes());
        }
    }
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Content {
    #[prost(string, tag = "3")]
    FileVersion(String),
    #[prost(message, tag = "5")]
    Summary(Summary),
    #[prost(message, tag = "7")]
    Session(Status),
}

/// Both a `SessionLog` and a `SessionEndInfo` begin so.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub status: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub tag: String,
    #[prost(oneof = "Datum", tags = "2, 4, 5")]
    pub datum: Option<Datum>,
    #[prost(message, optional, tag = "9")]
    pub metadata: Option<Metadata>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Datum {
    #[prost(float, tag = "2")]
    Scalar(f32),
    #[prost(message, tag = "4")]
    Image(Image),
    #[prost(message, tag = "5")]
    Histogram(Histogram),
}

#[derive(Clone, PartialEq, Message)]
pub struct Image {
    #[prost(uint32, tag = "1")]
    pub height: u32,
    #[prost(uint32, tag = "2")]
    pub width: u32,
    #[prost(uint32, tag = "3")]
    pub channels: u32,
    #[prost(bytes = "vec", tag = "4")]
    pub png: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Histogram {
    #[prost(double, tag = "1")]
    pub min: f64,
    #[prost(double, tag = "2")]
    pub max: f64,
    #[prost(double, tag = "3")]
    pub count: f64,
    #[prost(double, tag = "4")]
    pub sum: f64,
    #[prost(double, tag = "5")]
    pub sum_of_squares: f64,
    #[prost(double, repeated, tag = "6")]
    pub right_edges: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    pub counts: Vec<f64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Metadata {
    #[prost(message, optional, tag = "1")]
    pub dashboard: Option<Dashboard>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dashboard {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Bytes to TensorBoard, which are encoded as a message is.
    #[prost(message, optional, tag = "2")]
    pub content: Option<Trial>,
}

/// What the HParams dashboard is told: one of the two.
#[derive(Clone, PartialEq, Message)]
pub struct Trial {
    #[prost(message, optional, tag = "3")]
    pub start: Option<TrialStart>,
    #[prost(message, optional, tag = "4")]
    pub end: Option<Status>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TrialStart {
    #[prost(btree_map = "string, message", tag = "1")]
    pub settings: BTreeMap<String, Setting>,
    #[prost(double, tag = "5")]
    pub time: f64,
}

/// One of the three.
#[derive(Clone, PartialEq, Message)]
pub struct Setting {
    #[prost(double, optional, tag = "2")]
    pub number: Option<f64>,
    #[prost(string, optional, tag = "3")]
    pub text: Option<String>,
    #[prost(bool, optional, tag = "4")]
    pub flag: Option<bool>,
}
