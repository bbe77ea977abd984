//! All that a device holds of a run, as named tensors.

use std::ops::Range;

use trainer_core::attributes::SavedType;

use super::{Layout, Masters, Role};
use crate::{Buffer, ElementType, Method, Place};

/// The state is what a step changes, as one run of bytes that can be copied to another device: the
/// variables, as passes read them; any master weights; each parameter's moments; and for each parameter,
/// the 64-bit count of the steps that gave it a gradient. Frozen tensors lie apart.
#[derive(Clone, Debug)]
pub struct StateLayout {
    /// What a user's model is made of.
    pub variables: Vec<StateTensor>,
    pub optimizer: Vec<StateTensor>,
    /// For each parameter.
    pub moments: Vec<Vec<Buffer>>,
    pub masters: Option<Masters>,
    /// The float at which each parameter's master weight starts, and then that at which the last one's ends.
    master_edges: Vec<usize>,
    /// Likewise.
    moment_edges: Vec<usize>,
    /// All but the counts of steps.
    pub floats: usize,
    pub bytes: usize,
    pub frozen_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct StateTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub buffer: Buffer,
    /// Another tensor lies there too.
    pub is_alias: bool,
    /// In a file. A variable holds even whole numbers as floats.
    pub dtype: SavedType,
    /// What is saved, in place of floats that could not hold it.
    pub values: Option<Vec<i64>>,
}

impl StateTensor {
    pub fn is_apart(&self) -> bool {
        matches!(self.buffer.place, Place::Frozen(_))
    }

    /// It lies at `end`, which is moved past it.
    fn of_optimizer(name: String, shape: Vec<usize>, dtype: SavedType, end: &mut usize) -> Self {
        let element =
            if dtype == SavedType::Int64 { ElementType::Int64 } else { ElementType::Float32 };
        let buffer = Buffer { place: Place::State(*end), element, count: shape.iter().product() };
        *end += buffer.bytes() / size_of::<f32>();
        Self { name, shape, role: Role::Moment, buffer, is_alias: false, dtype, values: None }
    }
}

impl StateLayout {
    /// `method` is for the parameters whose groups have none of their own.
    pub fn new(layout: &Layout, method: &Method) -> Self {
        let (mut variables, mut optimizer) = (Vec::new(), Vec::new());
        for slot in layout.slots() {
            // A parameter that has an average is the optimizer's own, and no part of the result.
            if slot.average.is_some() { &mut optimizer } else { &mut variables }.push(
                StateTensor {
                    name: slot.variable.name.clone(),
                    shape: slot.variable.shape.clone(),
                    role: slot.role,
                    buffer: slot.buffer,
                    is_alias: slot.tied_to.is_some(),
                    dtype: if slot.counter { SavedType::Int64 } else { slot.attributes.dtype },
                    values: slot.attributes.values.clone(),
                },
            );
        }

        let parameters = layout.parameters().iter().map(|each| &layout.slots()[each.slot]);
        let (mut end, mut moments) = (layout.masters_start(), Vec::new());
        let mut master_edges = vec![end];
        for slot in parameters.clone() {
            end += slot.master_len();
            master_edges.push(end);
        }
        let mut moment_edges = vec![end];
        for slot in parameters.clone() {
            let own = slot.method.as_ref().unwrap_or(method).moments(&slot.variable.shape);
            let own = own.into_iter().map(|(moment, shape)| {
                let name = format!("{}.{moment}", slot.variable.name);
                let tensor = StateTensor::of_optimizer(name, shape, SavedType::Float32, &mut end);
                // A GPU loads four floats at a time where they are aligned.
                end = end.next_multiple_of(4);
                optimizer.push_mut(tensor).buffer
            });
            moments.push(own.collect());
            moment_edges.push(end);
        }
        let floats = end;
        optimizer.extend(parameters.map(|slot| {
            let name = format!("{}.step", slot.variable.name);
            StateTensor::of_optimizer(name, Vec::new(), SavedType::Int64, &mut end)
        }));
        Self {
            variables,
            optimizer,
            moments,
            masters: layout.masters(),
            master_edges,
            moment_edges,
            floats,
            bytes: end * size_of::<f32>(),
            frozen_bytes: layout.frozen_bytes(),
        }
    }

    /// The bytes that the variables take, with their padding.
    pub fn variables_end(&self) -> usize {
        self.master_edges[0] * size_of::<f32>()
    }

    /// The bytes of each of these parameters' master weights, then of their moments, and then of their
    /// counts of steps.
    pub fn optimizer_spans(&self, parameters: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let edges = [&self.master_edges, &self.moment_edges]
            .map(|all| all[parameters.start..=parameters.end].windows(2));
        let floats = edges
            .into_iter()
            .flatten()
            .map(|it| it[0] * size_of::<f32>()..it[1] * size_of::<f32>());
        let steps = |nth: usize| self.floats * size_of::<f32>() + nth * size_of::<u64>();
        floats.chain(parameters.map(move |nth| steps(nth)..steps(nth + 1)))
    }
}
