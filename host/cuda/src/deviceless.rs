//! What NVIDIA's own compiler and cuDNN make of a plan, which they can say with no GPU.

use std::cell::RefCell;

use trainer_core::Result;
use trainer_graph::{Plan, Precision};

use crate::compile::{Compiler, Target};
use crate::cudnn::{Engine, Graph, Planner};
use crate::operation::{Call, Operation};

fn compile(
    plan: &Plan,
    precision: Precision,
    choose: &dyn Fn(&Graph) -> Result<Option<Engine>>,
) -> Result<Vec<Operation>> {
    let constants = vec![0; plan.constants().len()];
    Compiler::new(Target::without_gpu(&constants, precision, choose))
        .compile(&plan.parts().concat())
}

/// The source of every kernel that the plan launches where there is no cuDNN.
pub fn sources_of(plan: &Plan) -> Result<Vec<String>> {
    let operations = compile(plan, Precision::F32, &|_| Ok(None))?.into_iter();
    Ok(operations
        .filter_map(
            |it| if let Call::Launch(launch) = it.call { Some(launch.source()) } else { None },
        )
        .collect())
}

/// Each of the plan's cuDNN graphs, with the engine that would run it on the GPU that `device`
/// describes in cuDNN's JSON. cuDNN must be loaded.
pub fn engines_without_gpu(
    plan: &Plan,
    precision: Precision,
    device: &str,
) -> Result<Vec<(String, Option<String>)>> {
    let (planner, found) =
        (Planner::for_description(device, precision, 1 << 30)?, RefCell::new(Vec::new()));
    compile(plan, precision, &|graph| {
        let engine = planner.choose(graph)?;
        found
            .borrow_mut()
            .push((graph.subject.clone(), engine.as_ref().map(|it| it.name.to_string())));
        Ok(engine)
    })?;
    Ok(found.into_inner())
}
