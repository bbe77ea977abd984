//! The driver, the processes and their sockets, as a queue of things that happen.

mod machines;
mod processes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::{Duration, Instant};

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind};
use trainer_control::*;

pub use self::machines::Turn;
use self::machines::{Cluster, TOO_FEW};
use self::processes::Process;
use super::chaos::{Chaos, InjectedFault};
use super::meter::{Call, Meter};
use super::rank::ShmAllReduce;
use super::scenario::{BEAT, PlannedFault, SILENCE, Scenario};
use super::script::Script;

/// No run here comes near it, unless it would never end.
const LONGEST_RUN: u64 = 600_000;

/// All that ranks can reach.
pub struct Host {
    pub scenario: Scenario,
    pub chaos: Chaos,
    pub now: u64,
    pub exchanges: BTreeMap<u64, ShmAllReduce>,
    /// The epoch and samples of each step, as last applied.
    pub used: BTreeMap<u64, (u64, Vec<u64>)>,
    copies: BTreeMap<StateId, Option<StateDigest>>,
    is_recovering: bool,
    failed_steps: Vec<u64>,
}

impl Host {
    pub fn exchange(&mut self, generation: u64) -> &mut ShmAllReduce {
        self.exchanges.get_mut(&generation).unwrap()
    }

    pub fn copy(&mut self, id: StateId) -> &mut Option<StateDigest> {
        self.copies.get_mut(&id).expect("a copy was used after it was let go")
    }

    pub fn fires(&mut self, kind: InjectedFault) -> bool {
        self.chaos.fires(kind, self.is_recovering)
    }

    /// A step that is not finite twice is rightly skipped, which would change the result.
    pub fn fails_once(&mut self, kind: InjectedFault, step: u64) -> bool {
        let failure_counts = !self.failed_steps.contains(&step) && self.fires(kind);
        self.failed_steps.extend(failure_counts.then_some(step));
        failure_counts
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.chaos.random.below(bound)
    }

    /// When a message arrives. None overtakes another.
    fn arrival(&mut self, last: &mut u64) -> u64 {
        let most = if self.fires(InjectedFault::Delay) { SILENCE / 4 } else { 4 };
        *last = (self.now + self.below(most)).max(*last);
        *last
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SimEvent {
    Tick,
    Move,
    Beat,
    Command,
    Report,
    Exit,
    /// These two are of a machine, where the others are of a process.
    Arrival,
    Hangup,
}

/// What came of a scenario, over all its resumes.
pub struct Run {
    /// `None` if a flipped bit slipped by with no second rank to see it.
    pub ending: Option<Ending>,
    pub last: Snapshot,
    pub events: Vec<Notice>,
    pub saves: Vec<(Snapshot, CheckpointReason)>,
    pub script: Script,
    pub host: Host,
    /// Steps committed that some rank had not applied.
    pub salvages: usize,
    pub turns: BTreeSet<Turn>,
    pub meter: Option<Meter>,
}

impl Run {
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.events.iter().filter_map(|event| match event {
            Notice::Fault { fault, .. } => Some(fault),
            _ => None,
        })
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.events.iter().filter_map(|event| match event {
            Notice::Step(step) => Some(step),
            _ => None,
        })
    }

    pub fn has_rolled_back(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Notice::RolledBack { .. }))
    }

    /// The fault that ended it, as the user reads it.
    pub fn failure(&self) -> String {
        let Some(Ending::Failed(fault)) = &self.ending else { panic!("{:?}", self.ending) };
        fault.to_string()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("injected faults: {:?}", self.host.chaos.fired);
            self.faults().for_each(|fault| println!("{fault}"));
        }
    }
}

/// Runs to the end. After a stop, or a vain wait for machines, it resumes from the latest
/// checkpoint, with another rank count.
pub fn run(scenario: &Scenario, chaos: Chaos) -> Run {
    let host = Host {
        scenario: scenario.clone(),
        chaos,
        now: 0,
        exchanges: BTreeMap::new(),
        used: BTreeMap::new(),
        copies: BTreeMap::new(),
        is_recovering: false,
        failed_steps: Vec::new(),
    };
    let (last, script) = (scenario.start(), scenario.script.clone());
    let mut run = Run {
        ending: None,
        last,
        events: Vec::new(),
        saves: Vec::new(),
        script,
        host,
        salvages: 0,
        turns: BTreeSet::new(),
        meter: scenario.is_metered.then(Meter::default),
    };
    loop {
        World::new(&mut run).live();
        let is_short = matches!(&run.ending, Some(Ending::Failed(it)) if it.message == TOO_FEW);
        if run.ending != Some(Ending::Stopped) && !is_short {
            return run;
        }
        let latest = run.saves.iter().rfind(|(_, reason)| *reason == CheckpointReason::Latest);
        assert_eq!(
            latest.map(|(it, _)| it.state_digest),
            Some(run.last.state_digest),
            "a stop must save"
        );
        run.last = Snapshot { id: 0, ..latest.unwrap().0.clone() };
        run.script = scenario.script.clone();
        let other = run.host.below(4) as usize;
        let Scenario { ranks, saves, .. } = &mut run.host.scenario;
        (*ranks, saves.saved) = (1 + (*ranks + other) % 5, Some(run.last.state_digest.step));
    }
}

/// One supervisor's life.
struct World<'a> {
    run: &'a mut Run,
    coordinator: Coordinator,
    cluster: Cluster,
    agenda: BinaryHeap<Reverse<(u64, u64, SimEvent, usize)>>,
    planned: u64,
    /// Every process ever started, and the present one of each rank.
    processes: Vec<Process>,
    present: Vec<Option<usize>>,
    committed: u64,
    /// The process whose flipped bit no rollback has undone yet.
    flipped: Option<usize>,
    is_blind: bool,
}

impl<'a> World<'a> {
    fn new(run: &'a mut Run) -> Self {
        let (host, snapshot) = (&mut run.host, run.last.clone());
        (host.now, host.copies) = (0, [(snapshot.id, Some(snapshot.state_digest))].into());
        host.exchanges.clear();
        let Scenario { schedule, saves, ranks, is_state_large, is_sharded, .. } =
            host.scenario.clone();
        let (committed, rank_facts) = (snapshot.state_digest.step, RankFacts::new());
        let cluster = Cluster::new(&host.scenario);
        run.ending = None;
        Self {
            run,
            coordinator: Coordinator::new(Start {
                schedule,
                saves,
                ranks,
                rank_facts,
                snapshot,
                is_state_large,
                is_sharded,
            }),
            agenda: BinaryHeap::new(),
            planned: 0,
            processes: Vec::new(),
            present: vec![None; cluster.ranks()],
            cluster,
            committed,
            flipped: None,
            is_blind: false,
        }
    }

    fn live(mut self) {
        self.plan(0, SimEvent::Tick, 0);
        self.launch_machines();
        while self.run.ending.is_none() && !self.is_blind {
            let Reverse((now, _, sim_event, id)) = self.agenda.pop().unwrap();
            assert!(now < LONGEST_RUN, "the run does not end");
            self.run.host.now = now;
            match sim_event {
                SimEvent::Tick
                | SimEvent::Report
                | SimEvent::Exit
                | SimEvent::Arrival
                | SimEvent::Hangup => self.drive(sim_event, id),
                _ if self.processes[id].is_dead => {}
                _ if now < self.processes[id].frozen_until => {
                    self.plan(self.processes[id].frozen_until, sim_event, id);
                }
                _ => self.animate(sim_event, id),
            }
        }
        if self.is_blind {
            self.run.ending = None;
        }
    }

    fn plan(&mut self, time: u64, sim_event: SimEvent, id: usize) {
        self.planned += 1;
        self.agenda.push(Reverse((time, self.planned, sim_event, id)));
    }

    fn drive(&mut self, sim_event: SimEvent, id: usize) {
        let now = Duration::from_millis(self.run.host.now);
        if sim_event == SimEvent::Tick {
            self.watch_machines(now);
            self.timed(Call::OnTime, |coordinator, _| coordinator.on_time(now));
            self.plan(self.run.host.now + BEAT, SimEvent::Tick, 0);
        } else if sim_event == SimEvent::Arrival {
            self.admit_machine(now, id);
        } else if sim_event == SimEvent::Hangup {
            self.hear_hangup(now, id);
        } else {
            let process = &mut self.processes[id];
            let rank = process.model.rank;
            if self.present[rank] != Some(id) {
                return;
            } else if sim_event == SimEvent::Exit {
                if self.cluster.is_down(rank) {
                    return;
                }
                self.coordinator.on_exit(now, rank, "died");
            } else if let Some(report) = process.reports.pop_front() {
                if let Report::Halted { state_digest, .. }
                | Report::Done { outcome: Outcome { state_digest, .. }, .. } = report
                {
                    process.told = state_digest.or(process.told);
                }
                self.run.meter.iter_mut().for_each(|meter| meter.count_report(&report));
                self.timed(Call::OnReport, |coordinator, _| {
                    coordinator.on_report(now, rank, report)
                });
            }
        }
        if self.run.host.fires(InjectedFault::Stop) {
            self.coordinator.stop();
        }
        self.afflict_machines();
        while let Some(action) = self.timed(Call::Poll, Coordinator::poll) {
            self.note_verified();
            self.carry_out(action);
        }
        self.note_verified();
        self.run.host.copies.retain(|&id, _| self.coordinator.needs(id));
        assert!(self.run.host.copies.len() <= 2 * ORDERS_AHEAD, "copies pile up");
    }

    fn timed<T>(&mut self, call: Call, make: impl FnOnce(&mut Coordinator, &mut Script) -> T) -> T {
        let started = self.run.meter.as_mut().map(|meter| (meter, Instant::now()));
        let answer = make(&mut self.coordinator, &mut self.run.script);
        started.into_iter().for_each(|(meter, since)| meter.count_time(call, since.elapsed()));
        answer
    }

    fn note_verified(&mut self) {
        let verified = self.coordinator.verified();
        if verified.id == self.run.last.id {
            return;
        }
        assert_eq!(*self.run.host.copy(verified.id), Some(verified.state_digest));
        self.run.last = verified.clone();
        let told = self.present.iter().flatten().filter_map(|&id| self.processes[id].told);
        let witnesses = told.filter(|it| it.step == verified.state_digest.step).count();
        let flipped = self.flipped.map(|id| self.processes[id].told.map(|it| it.step));
        self.is_blind |=
            flipped.is_some_and(|step| witnesses < 2 || step != Some(verified.state_digest.step));
    }

    fn carry_out(&mut self, action: Action) {
        assert!(self.run.ending.is_none(), "{action:?} follows the end");
        match action {
            Action::Start { rank } => self.start(rank),
            Action::Kill { rank } => {
                let id = self.present[rank].take().unwrap();
                self.processes[id].is_dead = true;
                self.is_blind |= self.flipped == Some(id) && !self.run.host.scenario.is_sharded;
            }
            Action::Send { rank, command } => {
                let is_work = matches!(command, Command::Join(_) | Command::Order(_));
                assert!(!(is_work && self.cluster.is_short()), "too few machines are given work");
                self.run.meter.iter_mut().for_each(|meter| meter.count_command(&command));
                self.command(self.present[rank].unwrap(), command);
            }
            Action::Record(event) => {
                self.check_notice(&event);
                self.fire_planned_faults();
                self.run.events.push(event);
            }
            Action::Save { snapshot, reason } => {
                assert_eq!(*self.run.host.copy(snapshot.id), Some(snapshot.state_digest));
                if let CheckpointReason::Best { value, .. } = reason {
                    self.run.host.scenario.saves.best[0].1 = Some(value);
                }
                if !self.is_blind {
                    self.run.saves.push((*snapshot, reason));
                }
            }
            Action::End(ending) => {
                assert_eq!(self.run.last.state_digest.step, self.committed, "the end loses steps");
                self.run.ending = Some(ending);
            }
        }
    }

    fn fire_planned_faults(&mut self) {
        while let Some((_, blow)) =
            self.run.host.scenario.planned_faults.pop_front_if(|it| it.0 == self.committed)
        {
            match blow {
                PlannedFault::KillRank(rank) => self.crash(self.present[rank].unwrap()),
                PlannedFault::KillMachine(node) => self.kill_machine(node, 0),
                PlannedFault::ReturnMachine(node) => {
                    self.plan(self.run.host.now, SimEvent::Arrival, node)
                }
            }
        }
    }

    /// Checks what can be checked only at the moment.
    fn check_notice(&mut self, event: &Notice) {
        match event {
            Notice::Step(step) => {
                assert_eq!(step.step, self.committed + 1, "a step is out of turn");
                let ids = step.computed.iter().filter_map(|&(rank, _)| self.present[rank]);
                let mut steps = ids.map(|id| self.processes[id].model.order_gate.step);
                self.run.salvages += usize::from(steps.any(|it| it == Some(self.committed)));
                self.committed = step.step;
                self.run.turns.extend(self.cluster.turns(step));
            }
            Notice::RolledBack { step } => (self.committed, self.flipped) = (*step, None),
            Notice::Fault { fault, .. } => {
                use FaultKind::*;
                let Some(rank) = fault.rank else { return };
                let is_just = match fault.kind {
                    RankExit | RankSilent | RankStall | Startup => {
                        self.present[rank].is_some_and(|id| self.processes[id].is_suspect)
                    }
                    Divergence => {
                        self.flipped.is_some_and(|id| self.processes[id].model.rank == rank)
                    }
                    _ => true,
                };
                assert!(is_just || self.is_tie(fault), "a healthy rank is blamed: {fault}");
            }
            _ => {}
        }
    }

    /// A mute rank and its only peer each blame the other.
    fn is_tie(&self, fault: &Fault) -> bool {
        let mut mute = self.processes.iter().filter(|it| it.model.is_mute);
        let accuses = |it: &Process| format!("its gradients did not reach rank {}:", it.model.rank);
        let present_ranks = self.present.iter().flatten().map(|&id| &self.processes[id]);
        let peers =
            present_ranks.filter(|it| !it.model.is_mute && it.model.order_gate.joined.is_some());
        peers.count() == 1 && mute.any(|it| fault.message.starts_with(&accuses(it)))
    }
}
