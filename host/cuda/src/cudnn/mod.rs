//! Convolution and bfloat16 attention, through cuDNN's graph API.

mod attention;
mod describe;
mod descriptor;
mod graph;
mod planner;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::Result;
use trainer_graph::Precision;

pub(crate) use self::attention::Extras;
use self::descriptor::{Descriptor, Value};
pub(crate) use self::graph::Graph;
use self::graph::{Storage, Structure};
pub(crate) use self::planner::{Engine, Planner};
use crate::Gpu;
use crate::api::call;
use crate::api::cudnn::*;
use crate::cost::Cost;
use crate::driver::Stream;
use crate::slice::{Bases, Slice};

/// What cuDNN has answered for a convolution or an attention, which decides its bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConvMethod {
    /// The pass, with its shapes.
    pub convolution: String,
    /// With none, it is lowered to cuBLAS.
    pub algorithm: Option<String>,
}

pub(crate) struct Cudnn {
    handle: cudnnHandle_t,
    planner: Planner,
    limits: Limits,
    chosen: RefCell<HashMap<Structure, Option<Engine>>>,
    /// Those of `chosen` that nobody has asked about yet.
    pub news: RefCell<Vec<ConvMethod>>,
}

impl Cudnn {
    pub fn new(stream: &Stream, gpu: &Gpu, precision: Precision, limits: Limits) -> Result<Self> {
        let (mut handle, (chosen, news)) = (null_mut(), Default::default());
        // SAFETY: the handle is made first, and is destroyed before the stream.
        unsafe {
            call!(cudnnCreate(&mut handle))?;
            let planner = Planner::new(handle, precision, gpu.largest_workspace());
            let cudnn = Self { handle, planner, limits, chosen, news };
            call!(cudnnSetStream(handle, stream.0.cast())).map(|()| cudnn)
        }
    }

    pub fn choose(&self, graph: &Graph) -> Result<Option<Engine>> {
        if let Some(known) = self.chosen.borrow().get(&graph.structure) {
            return Ok(known.clone());
        }
        let found =
            loading("loading cuDNN's heuristics", &self.limits, || self.planner.choose(graph))?;
        self.chosen.borrow_mut().insert(graph.structure.clone(), found.clone());
        let algorithm = found.as_ref().map(|engine| engine.name.to_string());
        self.news.borrow_mut().push(ConvMethod { convolution: graph.subject.clone(), algorithm });
        Ok(found)
    }

    pub fn enqueue(
        &self,
        GraphCall { graph, engine, workspace, .. }: &GraphCall,
        bases: &Bases,
    ) -> Result<()> {
        use {cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::CUDNN_TYPE_VOID_PTR};
        let numbers = graph.structure.tensors.iter().enumerate().filter_map(|(id, tensor)| {
            match tensor.storage {
                Storage::Number(number) => Some((id, number.get())),
                _ => None,
            }
        });
        let numbers = Vec::from_iter(numbers);
        let on_host =
            numbers.iter().map(|(id, number)| (id + 1, from_ref(number).cast_mut().cast()));
        let on_device = graph.memory.iter().map(|(id, at)| (id + 1, at.pointer(bases)));
        let (ids, pointers): (Vec<usize>, Vec<*mut c_void>) = on_device.chain(on_host).unzip();
        let attributes = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::sizes(&ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::of(CUDNN_TYPE_VOID_PTR, &pointers)),
            (
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                Value::of(CUDNN_TYPE_VOID_PTR, &[workspace.pointer(bases)]),
            ),
        ];
        let pack = Descriptor::new(
            cudnnBackendDescriptorType_t::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &attributes,
        )?;
        // SAFETY: the descriptors and the numbers are read at once, and all else is on the device.
        unsafe { call!(cudnnBackendExecute(self.handle, engine.descriptors[0].0, pack.0)) }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.chosen.get_mut().clear();
        // SAFETY: it is ours.
        unsafe { cudnnDestroy(self.handle) };
    }
}

pub(crate) struct GraphCall {
    pub graph: Graph,
    pub engine: Engine,
    pub workspace: Slice,
    pub cost: Cost,
}

impl GraphCall {
    pub fn cost(&self) -> Cost {
        Cost { algorithm: Some(self.engine.name.to_string()), ..self.cost.clone() }
    }
}
