//! Opens a run's model and loss, with its frozen tensors in the types that they are stored in.

use trainer_base::{ConfigError, Limits};
use trainer_executor::{NetworkSpec, Plans};
use trainer_graph::{ElementType, Layout, StoredTypes};
use trainer_sandbox::Kind;

use crate::resolve::Resolved;

/// Also gives `network` the types of its frozen tensors.
pub fn open_plans(
    resolved: &Resolved,
    network: &mut NetworkSpec,
    limits: Limits,
) -> Result<Plans, ConfigError> {
    let refuse = |fault| resolved.refuse_network(&fault);
    let mut plans = Plans::open(&resolved.library, network, limits).map_err(refuse)?;
    if plans.layout().frozen_bytes() > 0 {
        if resolved.stored_types.get().is_none() {
            _ = resolved.stored_types.set(starting_types(resolved, plans.layout())?);
        }
        network.layout.stored = resolved.stored_types.get().cloned().unwrap_or_default();
        plans.amend(network);
    }
    let fits = limits.plan_memory.map_or(Ok(()), |most| plans.layout().check_size(most.bytes()));
    fits.map_err(|error| refuse(resolved.bind("model").broke_contract(Kind::Model, error)))?;
    Ok(plans)
}

fn starting_types(resolved: &Resolved, layout: &Layout) -> Result<StoredTypes, ConfigError> {
    let in_files = layout.slots().iter().filter_map(|slot| {
        Some((slot.variable.name.clone(), ElementType::from(slot.attributes.file.as_ref()?.dtype)))
    });
    let mut types = StoredTypes::from_iter(in_files);
    if let Some(weights) = resolved.weights() {
        // What is wrong with the file is said when it is loaded.
        let found = weights.types(&resolved.fetch(&weights)?, layout, resolved.config.limits.io);
        let found = found.unwrap_or_default();
        // A copy that the file lacks starts as its source.
        types.extend(layout.slots().iter().filter_map(|slot| {
            Some((slot.variable.name.clone(), *found.get(slot.copy_of.as_ref()?)?))
        }));
        types.extend(found);
    }
    types.retain(|_, element| element.is_half());
    Ok(types)
}
