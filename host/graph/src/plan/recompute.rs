//! Launches that run again where their results are read, so that those need not be held: casts of
//! frozen tensors always, and parts of the forward pass where memory is short. They are the very
//! launches that ran first, so no bit changes.

use std::collections::{BTreeSet, HashMap};

use super::fusion::Task;
use super::record::Recording;
use crate::tape::{Entry, Phase, Program, Value};

/// A task, with its epilogue if it has one.
type Launch<'a> = &'a [Task];

fn launches(tasks: &[Task]) -> Vec<Launch<'_>> {
    tasks.chunk_by(|_, next| next.is_epilogue).collect()
}

fn inputs(launch: Launch<'_>) -> impl Iterator<Item = Value> {
    launch.iter().flat_map(|task| task.inputs.iter().copied())
}

fn outputs(launch: Launch<'_>) -> impl Iterator<Item = Value> {
    launch.iter().flat_map(|task| task.outputs.iter().copied())
}

/// Which launch makes each value, and which read it.
pub(super) struct Uses<'a> {
    launches: Vec<Launch<'a>>,
    makers: HashMap<Value, usize>,
    last_in_forward: HashMap<Value, usize>,
    read_in_backward: BTreeSet<Value>,
    results: BTreeSet<Value>,
}

impl<'a> Uses<'a> {
    pub fn new(recording: &Recording, tasks: &'a [Task]) -> Self {
        let (launches, results) = (launches(tasks), recording.results().collect());
        let (makers, last_in_forward, read_in_backward) = Default::default();
        let mut this = Self { launches, makers, last_in_forward, read_in_backward, results };
        for (at, &launch) in this.launches.iter().enumerate() {
            this.makers.extend(outputs(launch).map(|value| (value, at)));
            match launch[0].phase {
                Phase::Backward => this.read_in_backward.extend(inputs(launch)),
                _ => this.last_in_forward.extend(inputs(launch).map(|value| (value, at))),
            }
        }
        this
    }

    fn forward(&self) -> impl Iterator<Item = (usize, Launch<'a>)> {
        self.launches.iter().copied().enumerate().filter(|(_, it)| it[0].phase == Phase::Forward)
    }

    /// The last launch of each part but the last, for about so many parts. Each saves about as much
    /// for the backward pass, and ends where little is passed on.
    pub fn cuts(&self, program: &Program, parts: usize) -> Vec<usize> {
        let bytes = |value: Value| program[value].count * program[value].element.bytes();
        let own = |launch| outputs(launch).filter(|&it| !program[it].is_frozen);
        let (mut points, mut ending) = (Vec::new(), vec![0; self.launches.len()]);
        let (mut saved, mut live) = (0, 0);
        for (at, launch) in self.forward() {
            for value in own(launch) {
                saved += bytes(value) * usize::from(self.read_in_backward.contains(&value));
                live += bytes(value);
                ending[self.last_in_forward.get(&value).copied().unwrap_or(at)] += bytes(value);
            }
            live -= ending[at];
            points.push((at, saved, live));
        }
        let (share, mut cuts, mut rest, mut start) = (saved / parts, Vec::new(), &points[..], 0);
        while saved - start > share {
            let [first, end] =
                [share / 2, share].map(|it| rest.partition_point(|point| point.1 <= start + it));
            let window = first.min(end.saturating_sub(1))..end.max(1);
            let best = window.rev().min_by_key(|&nth| rest[nth].2).expect("it is not empty");
            cuts.push(rest[best].0);
            (start, rest) = (rest[best].1, &rest[best + 1..]);
        }
        cuts
    }

    /// The tasks, for a forward pass that keeps only what crosses these `cuts`.
    pub fn tasks(&self, program: &mut Program, cuts: &[usize]) -> Vec<Task> {
        let part = |at: usize| cuts.partition_point(|&last| last < at);
        let is_lazy = |launch: Launch| {
            launch[0].phase != Phase::Prologue
                && outputs(launch).all(|it| program[it].is_frozen && !self.results.contains(&it))
        };
        let lazy = Vec::from_iter(self.launches.iter().map(|it| is_lazy(it)));
        let is_dropped = |value: &Value, maker: usize| {
            self.launches[maker][0].phase == Phase::Forward
                && part(maker) < cuts.len()
                && self.last_in_forward.get(value).is_none_or(|&at| part(at) == part(maker))
                && !self.results.contains(value)
        };

        let (mut tasks, mut phase) = (Vec::new(), Phase::Prologue);
        // By launch: what it has made again in this phase, in place of each output.
        let mut remade = HashMap::<usize, HashMap<Value, Value>>::new();
        for (at, &launch) in self.launches.iter().enumerate().filter(|&(at, _)| !lazy[at]) {
            if std::mem::replace(&mut phase, launch[0].phase) != phase {
                remade.clear();
            }
            let again = |value: &Value| {
                let maker = self.makers.get(value).copied();
                maker.filter(|&it| lazy[it] || phase == Phase::Backward && is_dropped(value, it))
            };
            let (mut needed, mut pending) = (BTreeSet::new(), vec![at]);
            while let Some(reader) = pending.pop() {
                let makers = inputs(self.launches[reader]).filter_map(|it| again(&it));
                pending.extend(makers.filter(|it| !remade.contains_key(it) && needed.insert(*it)));
            }
            for maker in needed.into_iter().chain([at]) {
                let fresh = outputs(self.launches[maker]).filter(|_| maker != at);
                let fresh: HashMap<_, _> =
                    fresh.map(|it| (it, duplicate(program, it, phase))).collect();
                let latest = |value: &Value| {
                    let earlier = || again(value).map(|it| &remade[&it][value]);
                    *fresh.get(value).or_else(earlier).unwrap_or(value)
                };
                for task in self.launches[maker] {
                    let [inputs, outputs] =
                        [&task.inputs, &task.outputs].map(|all| all.iter().map(latest).collect());
                    let keeps_product = task.is_epilogue && self.outlives_epilogue(maker);
                    tasks.push(Task { inputs, outputs, phase, keeps_product, ..task.clone() });
                }
                remade.extend((maker != at).then_some((maker, fresh)));
            }
        }
        tasks
    }

    /// Whether the backward pass reads the product of a launch of the forward pass.
    fn outlives_epilogue(&self, at: usize) -> bool {
        let Task { outputs, phase, .. } = &self.launches[at][0];
        let is_read_later = self.last_in_forward.get(&outputs[0]).is_some_and(|&last| last > at);
        *phase == Phase::Forward && (is_read_later || self.read_in_backward.contains(&outputs[0]))
    }
}

/// Another value like this one, which is made in that phase.
fn duplicate(program: &mut Program, value: Value, phase: Phase) -> Value {
    let (new, mut info) = (Value(program.values.len()), program[value]);
    let entry = Entry { phase, outputs: vec![new], ..program.maker(value).clone() };
    info.entry = program.entries.len();
    program.entries.push(entry);
    program.values.push(info);
    new
}
