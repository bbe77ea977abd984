//! What the standard models of text share. It uses only the public API of `trainer-sdk`, and other
//! plugins are welcome to it.

pub mod attention;
pub mod pretrained;
pub mod tokens;
