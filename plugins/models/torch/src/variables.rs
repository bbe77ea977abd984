//! The tensors of the model's `state_dict`.

use trainer_core::attributes::{FilePlace, VariableAttributes};
use trainer_sdk::host::attributes::set_variable;
use trainer_sdk::prelude::*;

use crate::file::{Capture, Kind, Start, Variable};

pub fn declare(capture: &Capture, graph: &Graph) -> Result<()> {
    for Variable { name, kind, shape, saved_as, start } in &capture.variables {
        let mut attributes = VariableAttributes { dtype: *saved_as, ..Default::default() };
        let init = match *start {
            Start::Stored(offset, dtype) => {
                attributes.file =
                    Some(FilePlace { path: capture.path("weights.bin"), offset, dtype });
                Init::Constant(0.0)
            }
            Start::Exact(offset) => {
                let mut tensor = capture.constant(DType::Int64, shape, offset)?;
                attributes.values = Some(tensor.values()?.to_vec());
                Init::Values(tensor.make_float().to_vec())
            }
            Start::Tied(ref original) => Init::Copy(original.clone()),
        };
        match kind {
            Kind::Parameter => graph.parameter(name, shape, init),
            Kind::Frozen => graph.frozen(name, shape, init),
            Kind::Buffer => graph.buffer(name, shape, init),
        }?;
        if let Start::Tied(original) = start {
            graph.update_follow(name, original, 1.0)?;
        }
        set_variable(name, &attributes)?;
    }
    Ok(())
}
