//! Records of any size in a dataset's index, found by their number.

use serde::de::DeserializeOwned;
use trainer_sdk::host::index::{Edition, Writer};
use trainer_sdk::prelude::*;

/// Keep it in the index's summary.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Records {
    /// Where each record's place is listed.
    table: u64,
    pub length: u64,
}

/// Other bytes may go into the index between two records.
#[derive(Default)]
pub struct RecordWriter {
    starts: Vec<u64>,
}

impl RecordWriter {
    pub fn push(&mut self, writer: &mut Writer, record: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(record)?;
        self.starts.push(writer.position());
        writer.append(&(bytes.len() as u64).to_le_bytes())?;
        writer.append(&bytes)
    }

    pub fn length(&self) -> u64 {
        self.starts.len() as u64
    }

    pub fn finish(self, writer: &mut Writer) -> Result<Records> {
        let records = Records { table: writer.position(), length: self.length() };
        self.starts.iter().try_for_each(|start| writer.append(&start.to_le_bytes()))?;
        Ok(records)
    }
}

impl Records {
    pub fn get<T: DeserializeOwned>(self, nth: u64) -> Result<T> {
        self.get_from(Edition::Current, nth)
    }

    pub fn get_from<T: DeserializeOwned>(self, index: Edition, nth: u64) -> Result<T> {
        ensure!(nth < self.length, "there are only {} samples", self.length);
        let start = index.read_u64(self.table + 8 * nth)?;
        Ok(postcard::from_bytes(&index.read(start + 8, index.read_u64(start)?.try_into()?)?)?)
    }
}
