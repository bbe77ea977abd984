//! Picks the engine that runs a graph: by cuDNN's heuristics, never by timing, so every rank and
//! every run chooses alike.

use std::rc::Rc;

use trainer_core::Result;
use trainer_graph::Precision;

use super::descriptor::{Descriptor, Value};
use super::graph::Graph;
use crate::api::cudnn::cudnnBackendAttributeName_t::{self as Name, *};
use crate::api::cudnn::cudnnBackendAttributeType_t::*;
use crate::api::cudnn::cudnnBackendDescriptorType_t::*;
use crate::api::cudnn::cudnnBackendHeurMode_t::*;
use crate::api::cudnn::cudnnBackendNumericalNote_t::{self as Note, *};
use crate::api::cudnn::{cudnnDataType_t, cudnnHandle_t};

/// A graph's execution plan.
#[derive(Clone)]
pub(crate) struct Engine {
    pub name: Rc<str>,
    pub workspace: usize,
    /// The plan, and then all that it refers to.
    pub(super) descriptors: Rc<[Descriptor]>,
}

impl Engine {
    /// For a count that is made without cuDNN.
    pub fn any(workspace: usize) -> Self {
        Self { name: "any engine".into(), workspace, descriptors: Rc::new([]) }
    }
}

enum Gpu {
    Present(cudnnHandle_t),
    Described(Descriptor),
}

pub(crate) struct Planner {
    gpu: Gpu,
    precision: Precision,
    largest_workspace: usize,
}

impl Planner {
    pub fn new(handle: cudnnHandle_t, precision: Precision, largest_workspace: usize) -> Self {
        Self { gpu: Gpu::Present(handle), precision, largest_workspace }
    }

    /// For a GPU that is not there.
    pub fn for_description(
        json: &str,
        precision: Precision,
        largest_workspace: usize,
    ) -> Result<Self> {
        let json = (
            CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
            Value::of(CUDNN_TYPE_CHAR, json.as_bytes()),
        );
        Ok(Self {
            gpu: Gpu::Described(Descriptor::new(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &[json])?),
            precision,
            largest_workspace,
        })
    }

    /// The attributes with the GPU added, under the name for a handle or that for a description.
    fn on_gpu(
        &self,
        [present, described]: [Option<Name>; 2],
        attributes: &[(Name, Value)],
    ) -> Vec<(Name, Value)> {
        let gpu = match &self.gpu {
            &Gpu::Present(handle) => present.map(|name| (name, handle.into())),
            Gpu::Described(properties) => described.map(|name| (name, properties.into())),
        };
        attributes.iter().cloned().chain(gpu).collect()
    }

    /// The first deterministic engine that cuDNN proposes, if there is one.
    pub fn choose(&self, graph: &Graph) -> Result<Option<Engine>> {
        let mut parts = Vec::new();
        let operations = graph.structure.describe(&mut parts)?;
        let attributes = self.on_gpu(
            [Some(CUDNN_ATTR_OPERATIONGRAPH_HANDLE), None],
            &[(CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::descriptors(&operations))],
        );
        let Some(whole) =
            Descriptor::if_supported(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &attributes)?
        else {
            return Ok(None);
        };
        let is_float32 = graph.structure.tensors[0].element == cudnnDataType_t::CUDNN_DATA_FLOAT;
        let is_exact = is_float32 && self.precision != Precision::Tf32;
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let attributes = [
                (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, (&whole).into()),
                (CUDNN_ATTR_ENGINEHEUR_MODE, mode.into()),
            ];
            let attributes =
                self.on_gpu([None, Some(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP)], &attributes);
            let Some(heuristics) =
                Descriptor::if_supported(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &attributes)?
            else {
                continue;
            };
            let count = heuristics.get::<usize>(
                CUDNN_ATTR_ENGINEHEUR_RESULTS,
                CUDNN_TYPE_BACKEND_DESCRIPTOR,
                &mut [],
            )?;
            for config in heuristics.descriptors(
                CUDNN_ATTR_ENGINEHEUR_RESULTS,
                CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                count,
            )? {
                let Some(name) = name_if_sound(&config, is_exact)? else { continue };
                let names =
                    [CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP]
                        .map(Some);
                let attributes = self
                    .on_gpu(names, &[(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, (&config).into())]);
                let Some(plan) =
                    Descriptor::if_supported(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes)?
                else {
                    continue;
                };
                let workspace = plan.size(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
                if workspace <= graph.workspace_allowed(self.largest_workspace) {
                    let descriptors = [plan, config, heuristics, whole]
                        .into_iter()
                        .chain(operations)
                        .chain(parts)
                        .collect();
                    return Ok(Some(Engine { name: name.into(), workspace, descriptors }));
                }
            }
        }
        Ok(None)
    }
}

/// With its settings, which decide its bits too. `is_exact` forbids TF32.
fn name_if_sound(config: &Descriptor, is_exact: bool) -> Result<Option<String>> {
    const MOST_KNOBS: usize = 64;
    let engine =
        config.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engine.first() else { return Ok(None) };
    // As numbers, since there may be some that the enum lacks.
    let mut notes = [0u32; CUDNN_NUMERICAL_NOTE_TYPE_COUNT as usize];
    let count =
        engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)?;
    let has = |note: Note| notes.iter().take(count).any(|&it| it == note as u32);
    let rounds_inputs =
        has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE) || has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS);
    if has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)
        || has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)
        || is_exact && rounds_inputs
    {
        return Ok(None);
    }
    let knobs = config.descriptors(
        CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
        CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
        MOST_KNOBS,
    )?;
    let knobs = knobs.iter().map(|knob| {
        let mut kind = [0u32];
        knob.get(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, &mut kind)?;
        Ok(format!(" k{}={}", kind[0], knob.size(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE)? as isize))
    });
    let mut knobs = knobs.collect::<Result<Vec<_>>>()?;
    knobs.sort();
    let methods =
        [(CUDNN_NUMERICAL_NOTE_WINOGRAD, ", Winograd"), (CUDNN_NUMERICAL_NOTE_FFT, ", FFT")];
    let method = methods.iter().find(|(note, _)| has(*note)).map_or("", |it| it.1);
    Ok(Some(format!(
        "engine {}{}{method}",
        engine.size(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)?,
        knobs.concat()
    )))
}
