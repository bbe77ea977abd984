//! TCP connections on which both ends have proved the job's secret, by the Noise protocol.
//!
//! One end [`dial`]s, and the other keeps a [`Door`]. Nothing that a stranger sends gets past the
//! door, and nothing there waits for one.

mod channel;
mod cipher;
mod door;
mod handshake;
#[cfg(test)]
mod tests;

pub use channel::{Channel, RECORD, Reader, Writer};
pub use door::{Door, listen};
pub use handshake::{Secret, WRONG_SECRET, dial};
