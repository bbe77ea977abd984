//! The driver, the processes and their sockets, as a queue of things that happen.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::Duration;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind};

use super::chaos::{Chaos, Mishap};
use super::rank::{Exchange, Next, Rank};
use super::scenario::{BEAT, SILENCE, STALL, Scenario};
use super::script::Script;
use crate::*;

/// No run here comes near it, unless it would never end.
const LONGEST_RUN: u64 = 600_000;

/// All that ranks can reach.
pub struct Site {
    pub scenario: Scenario,
    pub chaos: Chaos,
    pub now: u64,
    pub exchanges: BTreeMap<u64, Exchange>,
    /// The epoch and samples of each step, as last applied.
    pub used: BTreeMap<u64, (u64, Vec<u64>)>,
    copies: BTreeMap<StateId, Option<Standing>>,
    is_recovering: bool,
    struck_steps: Vec<u64>,
}

impl Site {
    pub fn exchange(&mut self, generation: u64) -> &mut Exchange {
        self.exchanges.get_mut(&generation).unwrap()
    }

    pub fn copy(&mut self, id: StateId) -> &mut Option<Standing> {
        self.copies.get_mut(&id).expect("a copy was used after it was let go")
    }

    pub fn strikes(&mut self, kind: Mishap) -> bool {
        self.chaos.strikes(kind, self.is_recovering)
    }

    /// A step that is not finite twice is rightly skipped, which would change the result.
    pub fn strikes_once(&mut self, kind: Mishap, step: u64) -> bool {
        let strikes = !self.struck_steps.contains(&step) && self.strikes(kind);
        self.struck_steps.extend(strikes.then_some(step));
        strikes
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.chaos.random.below(bound)
    }

    /// When a message arrives. None overtakes another.
    fn arrival(&mut self, last: &mut u64) -> u64 {
        let most = if self.strikes(Mishap::Delay) { SILENCE / 4 } else { 4 };
        *last = (self.now + self.below(most)).max(*last);
        *last
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    Tick,
    Move,
    Beat,
    Command,
    Report,
    Exit,
}

struct Process {
    model: Rank,
    commands: VecDeque<Command>,
    reports: VecDeque<Report>,
    last_command: u64,
    last_report: u64,
    will_move: bool,
    frozen_until: u64,
    is_stuck: bool,
    is_dead: bool,
    /// Something has befallen it, so it may be blamed.
    is_suspect: bool,
    is_doomed: bool,
    /// The last state that the machine heard it to have, since it was told to join.
    told: Option<Standing>,
}

/// What came of a scenario, over all its resumes.
pub struct Run {
    /// `None` if a flipped bit slipped by with no second rank to see it.
    pub ending: Option<Ending>,
    pub last: Snapshot,
    pub events: Vec<Event>,
    pub saves: Vec<(Snapshot, Occasion)>,
    pub script: Script,
    pub site: Site,
    /// Steps committed that some rank had not applied.
    pub salvages: usize,
}

impl Run {
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.events.iter().filter_map(|event| match event {
            Event::Fault { fault, .. } => Some(fault),
            _ => None,
        })
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.events.iter().filter_map(|event| match event {
            Event::Step(step) => Some(step),
            _ => None,
        })
    }

    pub fn has_rolled_back(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Event::RolledBack { .. }))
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
            println!("mishaps: {:?}", self.site.chaos.fired);
            self.faults().for_each(|fault| println!("{fault}"));
        }
    }
}

/// Runs to the end. After a stop it resumes from the latest checkpoint, with another rank count.
pub fn run(scenario: &Scenario, chaos: Chaos) -> Run {
    let site = Site {
        scenario: scenario.clone(),
        chaos,
        now: 0,
        exchanges: BTreeMap::new(),
        used: BTreeMap::new(),
        copies: BTreeMap::new(),
        is_recovering: false,
        struck_steps: Vec::new(),
    };
    let (last, script) = (scenario.outset(), scenario.script.clone());
    let mut run = Run {
        ending: None,
        last,
        events: Vec::new(),
        saves: Vec::new(),
        script,
        site,
        salvages: 0,
    };
    loop {
        World::new(&mut run).live();
        if run.ending != Some(Ending::Stopped) {
            return run;
        }
        let latest = run.saves.iter().rfind(|(_, occasion)| *occasion == Occasion::Latest);
        assert_eq!(latest.map(|(it, _)| it.standing), Some(run.last.standing), "a stop must save");
        run.last = Snapshot { id: 0, ..latest.unwrap().0.clone() };
        run.script = scenario.script.clone();
        let other = run.site.below(4) as usize;
        let Scenario { ranks, saves, .. } = &mut run.site.scenario;
        (*ranks, saves.saved) = (1 + (*ranks + other) % 5, Some(run.last.standing.step));
    }
}

/// One supervisor's life.
struct World<'a> {
    run: &'a mut Run,
    machine: Machine,
    agenda: BinaryHeap<Reverse<(u64, u64, Happening, usize)>>,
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
        let (site, snapshot) = (&mut run.site, run.last.clone());
        (site.now, site.copies) = (0, [(snapshot.id, Some(snapshot.standing))].into());
        site.exchanges.clear();
        let Scenario { schedule, saves, ranks, .. } = site.scenario.clone();
        let (committed, identity) = (snapshot.standing.step, Identity::new());
        run.ending = None;
        Self {
            run,
            machine: Machine::new(Start { schedule, saves, ranks, identity, snapshot }),
            agenda: BinaryHeap::new(),
            planned: 0,
            processes: Vec::new(),
            present: vec![None; ranks],
            committed,
            flipped: None,
            is_blind: false,
        }
    }

    fn live(mut self) {
        self.plan(0, Happening::Tick, 0);
        while self.run.ending.is_none() && !self.is_blind {
            let Reverse((now, _, happening, id)) = self.agenda.pop().unwrap();
            assert!(now < LONGEST_RUN, "the run does not end");
            self.run.site.now = now;
            match happening {
                Happening::Tick | Happening::Report | Happening::Exit => self.drive(happening, id),
                _ if self.processes[id].is_dead => {}
                _ if now < self.processes[id].frozen_until => {
                    self.plan(self.processes[id].frozen_until, happening, id);
                }
                _ => self.animate(happening, id),
            }
        }
        if self.is_blind {
            self.run.ending = None;
        }
    }

    fn plan(&mut self, time: u64, happening: Happening, id: usize) {
        self.planned += 1;
        self.agenda.push(Reverse((time, self.planned, happening, id)));
    }

    fn drive(&mut self, happening: Happening, id: usize) {
        let now = Duration::from_millis(self.run.site.now);
        if happening == Happening::Tick {
            self.machine.on_time(now);
            self.plan(self.run.site.now + BEAT, Happening::Tick, 0);
        } else {
            let process = &mut self.processes[id];
            let rank = process.model.rank;
            if self.present[rank] != Some(id) {
                return;
            } else if happening == Happening::Exit {
                self.machine.on_exit(now, rank, "died");
            } else if let Some(report) = process.reports.pop_front() {
                if let Report::Halted { standing, .. }
                | Report::Done { outcome: Outcome { standing, .. }, .. } = report
                {
                    process.told = standing.or(process.told);
                }
                self.machine.on_report(now, rank, report);
            }
        }
        if self.run.site.strikes(Mishap::Stop) {
            self.machine.stop();
        }
        while let Some(action) = self.machine.poll(&mut self.run.script) {
            self.note_verified();
            self.carry_out(action);
        }
        self.note_verified();
        self.run.site.copies.retain(|&id, _| self.machine.needs(id));
        assert!(self.run.site.copies.len() <= 2 * ORDERS_AHEAD, "copies pile up");
    }

    fn note_verified(&mut self) {
        let verified = self.machine.verified();
        if verified.id == self.run.last.id {
            return;
        }
        assert_eq!(*self.run.site.copy(verified.id), Some(verified.standing));
        self.run.last = verified.clone();
        let told = self.present.iter().flatten().filter_map(|&id| self.processes[id].told);
        let witnesses = told.filter(|it| it.step == verified.standing.step).count();
        let flipped = self.flipped.map(|id| self.processes[id].told.map(|it| it.step));
        self.is_blind |=
            flipped.is_some_and(|step| witnesses < 2 || step != Some(verified.standing.step));
    }

    fn carry_out(&mut self, action: Action) {
        assert!(self.run.ending.is_none(), "{action:?} follows the end");
        match action {
            Action::Start { rank } => self.start(rank),
            Action::Kill { rank } => {
                let id = self.present[rank].take().unwrap();
                self.processes[id].is_dead = true;
                self.is_blind |= self.flipped == Some(id);
            }
            Action::Send { rank, command } => self.command(self.present[rank].unwrap(), command),
            Action::Record(event) => {
                self.witness(&event);
                self.run.events.push(event);
            }
            Action::Save { snapshot, occasion } => {
                assert_eq!(*self.run.site.copy(snapshot.id), Some(snapshot.standing));
                if let Occasion::Best { value, .. } = occasion {
                    self.run.site.scenario.saves.best[0].1 = Some(value);
                }
                if !self.is_blind {
                    self.run.saves.push((*snapshot, occasion));
                }
            }
            Action::End(ending) => {
                assert_eq!(self.run.last.standing.step, self.committed, "the end loses steps");
                self.run.ending = Some(ending);
            }
        }
    }

    /// Checks what can be checked only at the moment.
    fn witness(&mut self, event: &Event) {
        match event {
            Event::Step(step) => {
                assert_eq!(step.step, self.committed + 1, "a step is out of turn");
                let ids = step.computed.iter().filter_map(|&(rank, _)| self.present[rank]);
                let mut steps = ids.map(|id| self.processes[id].model.follower.step);
                self.run.salvages += usize::from(steps.any(|it| it == Some(self.committed)));
                self.committed = step.step;
            }
            Event::RolledBack { step } => (self.committed, self.flipped) = (*step, None),
            Event::Fault { fault, .. } => {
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

    /// A mute rank and its only peer have nothing but each other's word.
    fn is_tie(&self, fault: &Fault) -> bool {
        let mut mute = self.processes.iter().filter(|it| it.model.is_mute);
        let accuses = |it: &Process| format!("its sums did not reach rank {}:", it.model.rank);
        let seated = self.present.iter().flatten().map(|&id| &self.processes[id]);
        let peers = seated.filter(|it| !it.model.is_mute && it.model.follower.joined.is_some());
        peers.count() == 1 && mute.any(|it| fault.message.starts_with(&accuses(it)))
    }

    fn start(&mut self, rank: usize) {
        let (id, site) = (self.processes.len(), &mut self.run.site);
        assert!(self.present[rank].replace(id).is_none(), "a rank has two processes");
        let is_replacement = self.processes.iter().any(|it| it.model.rank == rank);
        self.processes.push(Process {
            model: Rank::new(rank),
            commands: VecDeque::new(),
            reports: VecDeque::new(),
            last_command: 0,
            last_report: 0,
            will_move: true,
            frozen_until: 0,
            is_stuck: false,
            is_dead: false,
            is_suspect: false,
            is_doomed: is_replacement && site.scenario.irreplaceable == Some(rank),
            told: None,
        });
        let (now, beat, ready) = (site.now, site.below(10), 10 + site.below(200));
        self.plan(now + beat, Happening::Beat, id);
        self.plan(now + ready, Happening::Move, id);
    }

    fn command(&mut self, id: usize, command: Command) {
        let (site, process) = (&mut self.run.site, &mut self.processes[id]);
        command.state().into_iter().for_each(|copy| _ = site.copies.entry(copy).or_default());
        match &command {
            Command::Halt { .. } => site.is_recovering = true,
            Command::Join(Membership { generation, members, .. }) => {
                site.exchanges.entry(*generation).or_insert_with(|| Exchange::new(members));
                process.told = None;
            }
            Command::Order(order) => site.is_recovering &= order.number < ORDERS_AHEAD as u64,
            Command::HandOver { .. } => {}
        }
        if site.strikes(Mishap::LostCommand) {
            process.is_suspect = true;
            return;
        }
        process.commands.push_back(command);
        let time = site.arrival(&mut process.last_command);
        self.plan(time, Happening::Command, id);
    }

    /// Lets one of a process's threads run.
    fn animate(&mut self, happening: Happening, id: usize) {
        let (site, process) = (&mut self.run.site, &mut self.processes[id]);
        match happening {
            Happening::Command => process.model.hear(process.commands.pop_front().unwrap()),
            Happening::Beat => {
                process.model.beat(site);
                self.plan(self.run.site.now + BEAT, Happening::Beat, id);
            }
            _ => self.step(id),
        }
        if happening != Happening::Move {
            self.wake(id, 0);
        }
        for report in std::mem::take(&mut self.processes[id].model.said) {
            let (site, process) = (&mut self.run.site, &mut self.processes[id]);
            if site.strikes(Mishap::LostReport) {
                process.is_suspect |= !matches!(report, Report::Heartbeat { .. });
                continue;
            }
            process.reports.push_back(report);
            let time = site.arrival(&mut process.last_report);
            self.plan(time, Happening::Report, id);
        }
    }

    fn wake(&mut self, id: usize, after: u64) {
        if !std::mem::replace(&mut self.processes[id].will_move, true) {
            self.plan(self.run.site.now + after, Happening::Move, id);
        }
    }

    fn step(&mut self, id: usize) {
        let (site, process) = (&mut self.run.site, &mut self.processes[id]);
        if process.is_stuck {
            return;
        }
        if process.model.is_starting() && (process.is_doomed || site.strikes(Mishap::FailedStart)) {
            return self.crash(id);
        }
        process.will_move = false;
        let next = process.model.advance(site);
        self.is_blind |=
            std::mem::take(&mut process.model.has_restored) && self.flipped == Some(id);
        let is_slow = site.scenario.slow_rank == Some(process.model.rank);
        let mut time = site.below(4);
        if process.model.is_computing() {
            time += if is_slow { 250 } else { 20 + site.below(20) };
            if site.strikes(Mishap::Crawl) {
                (process.model.is_crawling, time) = (true, 4 * STALL);
            }
        }
        match next {
            Next::Wait => return,
            Next::Die => return self.crash(id),
            Next::Work => self.wake(id, time),
            Next::Arrived => (0..self.processes.len()).for_each(|id| self.wake(id, time)),
        }
        self.afflict(id);
    }

    fn afflict(&mut self, id: usize) {
        let has_mute = self.processes.iter().any(|it| it.model.is_mute && !it.is_dead);
        let (site, process) = (&mut self.run.site, &mut self.processes[id]);
        let has_peers = process.model.peers(site) > 0;
        if site.strikes(Mishap::Crash) {
            process.reports.extend(process.model.said.iter().cloned());
            let time = site.arrival(&mut process.last_report);
            for _ in std::mem::take(&mut process.model.said) {
                self.plan(time, Happening::Report, id);
            }
            self.crash(id);
        } else if site.strikes(Mishap::CrashUnheard) {
            process.model.said.clear();
            process.reports.truncate(site.below(1 + process.reports.len() as u64) as usize);
            self.crash(id);
        } else if site.now > process.frozen_until + BEAT && site.strikes(Mishap::Pause) {
            process.frozen_until = site.now + site.below(SILENCE / 4);
        } else if site.strikes(Mishap::Freeze) {
            let time = SILENCE - BEAT + site.below(2 * BEAT);
            (process.frozen_until, process.is_suspect) = (site.now + time, true);
        } else if site.strikes(Mishap::FreezeForGood) {
            (process.frozen_until, process.is_suspect) = (2 * LONGEST_RUN, true);
        } else if site.strikes(Mishap::Stuck) {
            (process.is_stuck, process.is_suspect, process.model.is_crawling) = (true, true, false);
        } else if has_peers && !has_mute && site.strikes(Mishap::Mute) {
            (process.model.is_mute, process.is_suspect) = (true, true);
        } else if has_peers && self.flipped.is_none() && site.strikes(Mishap::Flip) {
            process.model.weights ^= 1 << site.below(64);
            self.flipped = Some(id);
        }
    }

    fn crash(&mut self, id: usize) {
        let process = &mut self.processes[id];
        (process.is_dead, process.is_suspect) = (true, true);
        let time = self.run.site.arrival(&mut process.last_report);
        self.plan(time, Happening::Exit, id);
    }
}
