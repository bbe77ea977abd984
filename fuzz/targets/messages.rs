//! What machines and ranks send one another, decoded in this process.
//!
//! An input is a byte for the type of message, and a frame's body.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde::Serialize;
use serde::de::DeserializeOwned;
use trainer_fuzz::mutate;
use trainer_rank::protocol::{self, Header, Input, Message, Setup};
use trainer_sandbox::Digests;
use trainer_supervisor::{Fingerprint, Frame, ToAgent, ToCoordinator};

const TYPES: u8 = 5;

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    receive(bytes);
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

/// An agent passes on what it has decoded, so that must decode again.
fn decode<T: Serialize + DeserializeOwned>(body: &[u8]) -> Option<T> {
    let frame = protocol::encode(&protocol::decode::<T>(body).ok()?).unwrap();
    Some(protocol::decode(&frame[size_of::<Header>()..]).unwrap())
}

/// `None` if it cannot be decoded.
fn receive(bytes: &[u8]) -> Option<()> {
    let (kind, body) = bytes.split_first()?;
    match kind % TYPES {
        0 => {
            if let Frame::Message(ToCoordinator::Hello(hello)) = decode(body)? {
                Fingerprint::default().difference(&hello.fingerprint);
            }
        }
        1 => _ = decode::<Frame<ToAgent>>(body)?,
        2 => {
            if let Message::Read { files, .. } = decode(body)? {
                let digests = Digests::default();
                files.into_iter().for_each(|file| _ = digests.merge(file));
            }
        }
        3 => _ = decode::<Input>(body)?,
        _ => _ = decode::<Setup>(body)?,
    }
    Some(())
}

/// In postcard, a variant's number and then zeros or ones is nearly always a message.
fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let variants = (0..TYPES).flat_map(|kind| (0..12).map(move |nth| (kind, nth)));
    let starts = variants.flat_map(|(kind, nth)| [vec![kind, nth], vec![kind, 0, nth]]);
    let all = starts.flat_map(|start| [0, 1].map(|fill| [start.clone(), vec![fill; 200]].concat()));
    all.filter(|seed| receive(seed).is_some())
}
