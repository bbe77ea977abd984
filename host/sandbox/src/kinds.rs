//! The seven kinds of plugin, as plain Rust. Nothing leaves here unchecked.

use trainer_base::Fault;
use trainer_core::graph::{CheckedGraph, Graph, Node};
use trainer_core::op::Op;
use trainer_core::wire::Wire;
use trainer_core::{
    Batch, Decision, Description, Epoch, Evaluation, Figure, Group, Joined, Key, LossValue, Mode,
    Named, Objective, Observation, Progress, Request, Role, Sample, Stage, Tensor, TensorType,
};
use wasmtime::{Store, component};

use crate::bindings::exports::trainer::plugin as exports;
use crate::bindings::trainer::plugin::types;
use crate::files::Purpose;
use crate::imports::Context;
use crate::index::Draft;
use crate::instance::{Exports, Instance, Returned};
use crate::{Binding, FieldsAttributes, FileSizes, Index, IndexBytes, Kind, Plugin, SampleRead};

type Result<T> = std::result::Result<T, Fault>;

macro_rules! kinds {
    ($($kind:ident: $interface:ident),*) => {$(
        pub struct $kind(Instance<exports::$interface::Guest>);

        impl Exports for exports::$interface::Guest {
            const KIND: Kind = Kind::$kind;

            fn find(
                code: &component::InstancePre<Context>,
                store: &mut Store<Context>,
                instance: &component::Instance,
            ) -> wasmtime::Result<Self> {
                exports::$interface::GuestIndices::new(code)?.load(store, instance)
            }
        }

        impl $kind {
            /// A fault that blames this plugin for something it returned.
            pub fn broke_contract(&self, how: impl std::fmt::Display) -> Fault {
                self.0.broke_contract(how)
            }

            /// Those that it was given, with what it has set since.
            pub fn field_attributes(&mut self) -> &FieldsAttributes {
                &self.0.context().attributes.fields
            }

            /// The size of its memories, in bytes.
            pub fn memory(&self) -> usize {
                self.0.memory()
            }
        })*

        impl Plugin {
            /// The JSON Schema of the table that it takes as a `kind`, as it gives it.
            pub fn schema(&self, kind: Kind) -> Result<String> {
                let binding = Binding::new(self.clone(), String::new(), Default::default());
                match kind {$(
                    Kind::$kind => Instance::<exports::$interface::Guest>::new(&binding)?
                        .call(|guest, store| guest.call_schema(store).map(Ok)),
                )*}
            }
        }
    };
}
kinds!(
    Dataset: dataset, Transform: transform, Sampler: sampler, Model: model,
    Loss: loss, Metric: metric, Scheduler: scheduler
);

macro_rules! stateful {
    ($($kind:ident),*) => {$(
        impl $kind {
            pub fn save(&mut self) -> Result<Vec<u8>> {
                self.0.call(|guest, store| guest.call_save(store))
            }

            pub fn restore(&mut self, state: &[u8]) -> Result<()> {
                self.0.call(|guest, store| guest.call_restore(store, state))
            }
        }
    )*};
}
stateful!(Sampler, Scheduler);

macro_rules! opened_on_data {
    ($($kind:ident),*) => {$(
        impl $kind {
            pub fn open(binding: &Binding, data: &Description) -> Result<Self> {
                let (mut this, data) = (Self(Instance::new(binding)?), data.clone().lower());
                this.0.call::<_, ()>(|guest, store| guest.call_open(store, &binding.config, &data))?;
                Ok(this)
            }
        }
    )*};
}
opened_on_data!(Sampler, Model, Metric);

impl Dataset {
    fn unopened(binding: &Binding, role: &Role) -> Result<Self> {
        let mut this = Self(Instance::new(binding)?);
        this.0.context().wasi.entropy.base = role.key;
        Ok(this)
    }

    /// `earlier` is the index that a rescan replaces.
    pub fn build_index(
        binding: &Binding,
        role: &Role,
        earlier: Option<IndexBytes>,
    ) -> Result<Index> {
        Self::build_index_showing(binding, role, earlier, FileSizes::new())
    }

    /// The plugin finds the files of `shown` with those sizes, whatever has become of them.
    pub fn build_index_showing(
        binding: &Binding,
        role: &Role,
        earlier: Option<IndexBytes>,
        shown: FileSizes,
    ) -> Result<Index> {
        let (mut builder, role) = (Self::unopened(binding, role)?, role.clone().lower());
        let context = builder.0.context();
        context.draft = Some(Draft::new(earlier, context.limits.index_size)?);
        context.files.purpose = Purpose::index(shown);
        let config = &binding.config;
        builder.0.call::<_, ()>(|guest, store| guest.call_build_index(store, config, &role))?;
        let Context { draft, files, .. } = builder.0.context();
        let (Some(draft), Purpose::Index { sizes, .. }) = (draft.take(), &mut files.purpose) else {
            unreachable!("both were put there above")
        };
        draft.finish(std::mem::take(sizes))
    }

    pub fn open(binding: &Binding, role: &Role, index: IndexBytes) -> Result<Self> {
        let (mut this, role) = (Self::unopened(binding, role)?, role.clone().lower());
        this.0.context().index = Some(index);
        this.0.call::<_, ()>(|guest, store| guest.call_open(store, &binding.config, &role))?;
        Ok(this)
    }

    pub fn describe(&mut self) -> Result<Description> {
        self.0.call(|guest, store| guest.call_describe(store))
    }

    pub fn revise(&mut self, revision: &[u8]) -> Result<()> {
        self.0.call(|guest, store| guest.call_revise(store, revision))
    }

    /// Makes a call for samples, and keeps what it reads for [`take_reads`](Self::take_reads).
    fn call_for<W, T: Wire<W>>(
        &mut self,
        indices: &[u64],
        export: impl FnOnce(&exports::dataset::Guest, &mut Store<Context>) -> Returned<W>,
    ) -> Result<T> {
        let files = &mut self.0.context().files;
        let (earlier, in_hand) = (files.sample_reads.len(), (indices.len() == 1).then_some(0));
        files.purpose = Purpose::Samples { in_hand };
        let reply = self.0.call_keyed(indices, export);
        let files = &mut self.0.context().files;
        files.purpose = Purpose::Other;
        for read in files.sample_reads.iter_mut().skip(earlier) {
            read.sample = read.sample.and_then(|place| indices.get(place as usize).copied());
        }
        reply
    }

    /// What it has read for samples since this was last asked.
    pub fn take_reads(&mut self) -> Vec<SampleRead> {
        std::mem::take(&mut self.0.context().files.sample_reads)
    }

    pub fn get(&mut self, indices: &[u64]) -> Result<Vec<Sample>> {
        let samples = self.call_for(indices, |guest, store| guest.call_get(store, indices))?;
        self.0.counted(samples, indices.len(), "samples")
    }

    /// As [`get`](Self::get), joined by the plugin if it can.
    pub fn get_joined(&mut self, indices: &[u64]) -> Result<Joined> {
        let Some(stacks) = self.0.stacks.clone() else {
            return self.get(indices).map(Joined::Loose);
        };
        match self.call_for(indices, |_, store| stacks.call_get(store, indices))? {
            Joined::Loose(samples) => {
                self.0.counted(samples, indices.len(), "samples").map(Joined::Loose)
            }
            Joined::Stacked(batch) => {
                let has_rows = |(_, it): &(_, Tensor)| it.shape.first() == Some(&batch.size);
                if batch.size == indices.len()
                    && batch.tensors.iter().all(has_rows)
                    && batch.texts.is_empty()
                {
                    return Ok(Joined::Stacked(batch));
                }
                Err(self
                    .broke_contract(format_args!("it gave no stack of {} samples", indices.len())))
            }
        }
    }

    /// The samples have at least these fields.
    pub fn peek(&mut self, indices: &[u64], fields: &[String]) -> Result<Vec<Sample>> {
        let samples =
            self.call_for(indices, |guest, store| guest.call_peek(store, indices, fields))?;
        self.0.counted(samples, indices.len(), "samples")
    }

    pub fn name(&mut self, index: u64) -> Result<String> {
        self.0.call(|guest, store| guest.call_name(store, index))
    }

    /// After a failed [`get`](Self::get): the place in its list of the sample at fault.
    pub fn current_sample(&self) -> Option<usize> {
        self.0.current_sample()
    }
}

impl Transform {
    /// Also gives its stage, and the description of what it makes.
    pub fn open(binding: &Binding, data: &Description) -> Result<(Self, Stage, Description)> {
        let (mut this, data) = (Self(Instance::new(binding)?), data.clone().lower());
        let (stage, made) =
            this.0.call(|guest, store| guest.call_open(store, &binding.config, &data))?;
        Ok((this, stage, made))
    }

    pub fn map_samples(&mut self, samples: Vec<Sample>, keys: &[u64]) -> Result<Vec<Sample>> {
        let samples: Vec<types::Sample> = samples.lower();
        let mapped = self
            .0
            .call_keyed(keys, |guest, store| guest.call_map_samples(store, &samples, keys))?;
        self.0.counted(mapped, samples.len(), "samples")
    }

    pub fn collate(&mut self, samples: Vec<Sample>, key: Key) -> Result<Batch> {
        let samples: Vec<types::Sample> = samples.lower();
        let batch = self
            .0
            .call_keyed(&[key.0], |guest, store| guest.call_collate(store, &samples, key.0))?;
        self.of_size(batch, samples.len())
    }

    pub fn map_batch(&mut self, batch: Batch, key: Key) -> Result<Batch> {
        let (size, batch) = (batch.size, batch.lower());
        let mapped = self
            .0
            .call_keyed(&[key.0], |guest, store| guest.call_map_batch(store, &batch, key.0))?;
        self.of_size(mapped, size)
    }

    /// What it does to a micro-batch of these types, if it has a graph for that.
    pub fn build(&mut self, inputs: Named<TensorType>) -> Result<Option<CheckedGraph>> {
        let Some(export) = self.0.graph.clone() else { return Ok(None) };
        let types: Named<types::TensorType> = inputs.clone().lower();
        let graph: Option<Graph> = self.0.call(|_, store| export.call_build(store, &types))?;
        let is_impure = |node: &Node| match node {
            Node::Operation(it) => matches!(it.op, Op::Random { .. } | Op::Dropout { .. }),
            other => matches!(other, Node::Variable(_)),
        };
        if graph.iter().flat_map(|it| &it.nodes).any(is_impure) {
            return Err(self.broke_contract("its graph has a variable, or draws at random"));
        }
        graph.map(|graph| checked(&mut self.0, graph, inputs)).transpose()
    }

    /// The types of a micro-batch that has been through such a graph.
    pub fn types_after(graph: &CheckedGraph) -> Named<TensorType> {
        let (mut types, outputs) = (graph.inputs().clone(), graph.output_types());
        types.retain(|(name, _)| outputs.iter().all(|(output, _)| output != name));
        [outputs, types].concat()
    }

    fn of_size(&self, batch: Batch, size: usize) -> Result<Batch> {
        if batch.size == size {
            return Ok(batch);
        }
        Err(self.broke_contract(format_args!("it made a batch of {} from {size}", batch.size)))
    }

    /// After a failed [`map_samples`](Self::map_samples): the place of the sample at fault.
    pub fn current_sample(&self) -> Option<usize> {
        self.0.current_sample()
    }
}

impl Sampler {
    pub fn prepare(&mut self, epoch: Epoch) -> Result<Request> {
        self.0.call_keyed(&[epoch.key.0], |guest, store| guest.call_prepare(store, epoch.lower()))
    }

    pub fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>> {
        let (epoch, wanted) = (epoch.lower(), count.lower());
        let indices = self.0.call_keyed(&[epoch.key], |guest, store| {
            guest.call_page(store, epoch, first, wanted)
        })?;
        self.0.counted(indices, count, "indices")
    }

    pub fn observe(&mut self, observation: Observation) -> Result<()> {
        self.0.call(|guest, store| guest.call_observe(store, &observation.lower()))
    }
}

impl Model {
    pub fn build(&mut self, mode: Mode, inputs: Named<TensorType>) -> Result<CheckedGraph> {
        let types: Named<types::TensorType> = inputs.clone().lower();
        let graph = self.0.call(|guest, store| guest.call_build(store, mode.lower(), &types))?;
        let mut graph = checked(&mut self.0, graph, inputs)?;
        let attributes = &mut self.0.context().attributes;
        attributes.bytes = 0;
        for (name, attributes) in std::mem::take(&mut attributes.variables) {
            // Only the training graph need declare every variable.
            if mode == Mode::Train {
                graph.set_attributes(&name, attributes).map_err(|it| self.broke_contract(it))?;
            }
        }
        Ok(graph)
    }
}

impl Loss {
    pub fn open(binding: &Binding, data: &Description) -> Result<(Self, Objective)> {
        let (mut this, data) = (Self(Instance::new(binding)?), data.clone().lower());
        let objective =
            this.0.call(|guest, store| guest.call_open(store, &binding.config, &data))?;
        Ok((this, objective))
    }

    pub fn build(&mut self, inputs: Named<TensorType>) -> Result<CheckedGraph> {
        let types: Named<types::TensorType> = inputs.clone().lower();
        let graph = self.0.call(|guest, store| guest.call_build(store, &types))?;
        checked(&mut self.0, graph, inputs)
    }

    pub fn compute(&mut self, batch: Batch, want_gradients: bool) -> Result<LossValue> {
        self.0.call(|guest, store| guest.call_compute(store, &batch.lower(), want_gradients))
    }
}

fn checked<E: Exports>(
    author: &mut Instance<E>,
    graph: Graph,
    inputs: Named<TensorType>,
) -> Result<CheckedGraph> {
    let (nodes, most) = (graph.nodes.len(), author.context().limits.graph_nodes);
    if nodes > most {
        let how = format!("its graph has {nodes} nodes, more than {most} (limits.graph_nodes)");
        return Err(author.broke_contract(how));
    }
    CheckedGraph::check(graph, inputs).map_err(|error| author.broke_contract(error))
}

impl Metric {
    pub fn records(&mut self, batch: Batch) -> Result<Vec<String>> {
        let size = batch.size;
        let records = self.0.call(|guest, store| guest.call_records(store, &batch.lower()))?;
        self.0.counted(records, size, "records")
    }

    pub fn fold(&mut self, records: &[String]) -> Result<()> {
        self.0.call(|guest, store| guest.call_fold(store, records))
    }

    pub fn finish(&mut self) -> Result<Vec<Figure>> {
        self.0.call(|guest, store| guest.call_finish(store))
    }
}

impl Scheduler {
    pub fn open(binding: &Binding, groups: &[Group]) -> Result<Self> {
        let mut this = Self(Instance::new(binding)?);
        let groups: Vec<types::Group> = groups.to_vec().lower();
        this.0.call::<_, ()>(|guest, store| guest.call_open(store, &binding.config, &groups))?;
        Ok(this)
    }

    pub fn decide(&mut self, progress: Progress) -> Result<Decision> {
        self.0
            .call_keyed(&[progress.step], |guest, store| guest.call_decide(store, progress.lower()))
    }

    pub fn observe(&mut self, evaluation: Evaluation) -> Result<()> {
        self.0.call(|guest, store| guest.call_observe(store, &evaluation.lower()))
    }
}
