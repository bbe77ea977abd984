//! Which of a pipeline's last transforms are better left to the device.

use trainer_base::Fault;
use trainer_core::Description;
use trainer_sandbox::{FieldsAttributes, Transform};

use super::{Pipeline, Step, fixed_bytes};

impl Pipeline {
    /// The last transforms that have graphs, from where samples are smallest, each with what it is
    /// opened with. There are none if samples need padding, which must come after the transforms.
    pub fn graph_transforms(&mut self) -> Result<Vec<(Description, FieldsAttributes)>, Fault> {
        let (count, mut smallest) = (self.steps.len(), fixed_bytes(self.description()));
        let mut first = count;
        for nth in (0..count).rev() {
            let (takes, earlier) = (self.description_after(nth), &self.steps[..nth]);
            let (types, bytes) = (takes.batch_types(2), fixed_bytes(takes));
            // After a transform of micro-batches, the description need not be all that there is.
            let fits = takes.is_uniform() && earlier.iter().all(Step::takes_samples);
            let Step { transform, gives, .. } = &mut self.steps[nth];
            let graph = if fits && gives.is_uniform() { transform.build(types)? } else { None };
            let Some(made) = graph.as_ref().map(Transform::types_after) else { break };
            if let Some((name, wanted)) = gives.batch_types(2).iter().find(|it| !made.contains(it))
            {
                let how = format_args!("its graph does not give `{name}` as {wanted}");
                return Err(transform.broke_contract(how));
            }
            if bytes < smallest {
                (first, smallest) = (nth, bytes);
            }
        }
        let opened =
            |nth: usize| (self.description_after(nth).clone(), self.attributes_after(nth).clone());
        Ok((first..count).map(opened).collect())
    }
}
