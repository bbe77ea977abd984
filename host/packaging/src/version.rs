//! A plugin's own version, in the custom section where Wasm tools look for one.

use wasm_encoder::{CustomSection, Section};
use wasmparser::{Parser, Payload};

const SECTION: &str = "version";

pub fn append(wasm: &mut Vec<u8>, version: &str) {
    CustomSection { name: SECTION.into(), data: version.as_bytes().into() }.append_to(wasm);
}

/// The file's own, and not that of a module inside it.
pub fn read(wasm: &[u8]) -> Option<String> {
    let (mut version, mut depth) = (None, 0);
    for payload in Parser::new(0).parse_all(wasm).map_while(Result::ok) {
        match payload {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::CustomSection(it) if depth == 1 && it.name() == SECTION => {
                version = Some(it.data())
            }
            _ => {}
        }
    }
    version.map(|it| trainer_base::text::clipped(String::from_utf8_lossy(it).into()))
}
