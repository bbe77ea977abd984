//! The bindings generated from `wit/`. Each kind's world borrows the types and imports of one
//! shared world, so a plugin exports only the kinds it names.

// The generator's unsafe blocks carry no comments.
#![allow(clippy::undocumented_unsafe_blocks, clippy::too_many_arguments)]

pub mod imports {
    wit_bindgen::generate!({ path: "wit", world: "imports", generate_unused_types: true });
}

use imports::trainer::plugin::types;
trainer_core::wire_types!(types);

macro_rules! kind_worlds {
    ($($kind:ident: $world:literal),*) => {$(
        pub mod $kind {
            wit_bindgen::generate!({
                path: "wit",
                world: $world,
                pub_export_macro: true,
                with: {
                    "trainer:plugin/types@0.1.0": crate::abi::worlds::imports::trainer::plugin::types,
                    "trainer:plugin/host@0.1.0": crate::abi::worlds::imports::trainer::plugin::host,
                    "trainer:plugin/files@0.1.0": crate::abi::worlds::imports::trainer::plugin::files,
                    "trainer:plugin/index@0.1.0": crate::abi::worlds::imports::trainer::plugin::index,
                    "trainer:plugin/images@0.1.0": crate::abi::worlds::imports::trainer::plugin::images,
                    "trainer:plugin/shapes@0.1.0": crate::abi::worlds::imports::trainer::plugin::shapes,
                    "trainer:plugin/attributes@0.1.0": crate::abi::worlds::imports::trainer::plugin::attributes,
                    "trainer:plugin/batching@0.1.0": crate::abi::worlds::imports::trainer::plugin::batching,
                },
            });
        }
    )*};
}

kind_worlds! {
    dataset: "stacking-dataset-plugin",
    transform: "graph-transform-plugin",
    sampler: "sampler-plugin",
    model: "model-plugin",
    loss: "loss-plugin",
    metric: "metric-plugin",
    scheduler: "scheduler-plugin"
}
