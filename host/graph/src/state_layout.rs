//! All that a step changes on a device, as one run of bytes that can be copied to another.

use std::ops::Range;

use trainer_core::attributes::SavedType;

use crate::{Layout, Method};

/// The variables; then each of the optimizer's moments, laid out like a gradient; then, for each
/// parameter, the 64-bit count of the steps that gave it a gradient.
#[derive(Clone, Debug)]
pub struct StateLayout {
    pub variables: Vec<StateTensor>,
    pub optimizer: Vec<StateTensor>,
    pub bytes: usize,
}

/// One tensor of the state.
#[derive(Clone, Debug)]
pub struct StateTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
    /// In a file. Here, whole numbers are floats among the variables, and integers in the optimizer.
    pub dtype: SavedType,
    /// What is saved, in place of floats that could not hold it.
    pub values: Option<Vec<i64>>,
}

impl StateLayout {
    pub fn new(layout: &Layout, method: &Method) -> Self {
        let mut end = 0;
        let mut part = |name: String, shape: &[usize], width: usize, dtype: SavedType| {
            let start = end;
            end += shape.iter().product::<usize>() * width;
            StateTensor { name, shape: shape.to_vec(), bytes: start..end, dtype, values: None }
        };
        let all = layout.slots().iter().map(|slot| {
            let dtype = if slot.counter { SavedType::Int64 } else { slot.attributes.dtype };
            let part =
                part(slot.variable.name.clone(), &slot.variable.shape, size_of::<f32>(), dtype);
            StateTensor { values: slot.attributes.values.clone(), ..part }
        });
        // A parameter that has an average is the optimizer's own, and no part of the result.
        let (mut variables, mut optimizer) = (Vec::new(), Vec::new());
        for (part, slot) in all.zip(layout.slots()) {
            if slot.average.is_some() { &mut optimizer } else { &mut variables }.push(part);
        }

        let parameters =
            || layout.parameters().iter().map(|each| &layout.slots()[each.slot].variable);
        for moment in method.moments() {
            optimizer.extend(parameters().map(|parameter| {
                part(
                    format!("{}.{moment}", parameter.name),
                    &parameter.shape,
                    size_of::<f32>(),
                    SavedType::Float32,
                )
            }));
        }
        optimizer.extend(parameters().map(|each| {
            part(format!("{}.step", each.name), &[], size_of::<u64>(), SavedType::Int64)
        }));
        Self { variables, optimizer, bytes: end }
    }
}
