//! The Wasm side of the contract. It is public only so that the export macros can reach it.

mod entropy;
pub mod exports;
mod instance;
pub(crate) mod services;
pub mod worlds;
