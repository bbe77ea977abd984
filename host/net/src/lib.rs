//! TCP connections on which both ends have proved the job's secret, by the Noise protocol.
//!
//! One end [`dial`]s, and the other keeps an [`AuthListener`]. Nothing from an unauthenticated peer
//! gets past the listener, and nothing there waits for one.

mod auth_listener;
mod channel;
mod cipher;
mod handshake;
#[cfg(test)]
mod tests;

pub use auth_listener::{AuthListener, listen};
pub use channel::{Channel, RECORD, Reader, Writer};
pub use handshake::{Secret, WRONG_SECRET, dial};
