//! How each convolution and attention is computed. cuDNN is asked on each rank, and must choose the same on all.

use std::collections::hash_map::{Entry, HashMap};

use trainer_base::{Fault, FaultKind};
use trainer_cuda::ConvMethod;

const LOWERED: &str = "our own kernels and cuBLAS";

/// By convolution: the first rank that reported it, and its method.
#[derive(Default)]
pub struct ConvMethods(HashMap<String, (usize, String)>);

impl ConvMethods {
    pub fn note(&mut self, rank: usize, found: ConvMethod) -> Result<(), Fault> {
        let method = found.algorithm.unwrap_or_else(|| LOWERED.into());
        match self.0.entry(found.convolution) {
            Entry::Vacant(place) => {
                let convolution = place.key();
                if method == LOWERED {
                    tracing::info!(
                        "{convolution} uses {LOWERED}: cuDNN supports no deterministic engine \
                         for it within the allowed workspace"
                    );
                } else {
                    tracing::debug!("{convolution} uses {method}");
                }
                place.insert((rank, method));
            }
            Entry::Occupied(known) if known.get().1 != method => {
                let (convolution, (other, first)) = (known.key(), known.get());
                let message = format!(
                    "{convolution} uses {method} here, and {first} on rank {other}, so results \
                     would depend on the rank"
                );
                return Err(Fault::new(FaultKind::Mismatch, message).on_rank(rank));
            }
            Entry::Occupied(_) => {}
        }
        Ok(())
    }
}
