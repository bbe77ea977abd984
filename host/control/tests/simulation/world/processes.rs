//! The ranks' processes, their sockets, and faults of a single process.

use std::collections::VecDeque;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_control::*;

use super::{LONGEST_RUN, SimEvent, World};
use crate::chaos::InjectedFault;
use crate::rank::{Next, Rank, ShmAllReduce};
use crate::scenario::{BEAT, SILENCE, STALL};

pub(super) struct Process {
    pub model: Rank,
    commands: VecDeque<Command>,
    pub reports: VecDeque<Report>,
    last_command: u64,
    last_report: u64,
    will_move: bool,
    pub frozen_until: u64,
    is_stuck: bool,
    pub is_dead: bool,
    /// A fault was injected into it, so it may be blamed.
    pub is_suspect: bool,
    is_doomed: bool,
    /// The last state that the coordinator heard it to have, since it was told to join.
    pub told: Option<StateDigest>,
}

impl World<'_> {
    pub(super) fn start(&mut self, rank: usize) {
        let is_dead = self.cluster.is_down(rank);
        let (id, host) = (self.processes.len(), &mut self.run.host);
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
            is_dead,
            is_suspect: false,
            is_doomed: is_replacement && host.scenario.irreplaceable == Some(rank),
            told: None,
        });
        let (now, beat, ready) = (host.now, host.below(10), 10 + host.below(200));
        self.plan(now + beat, SimEvent::Beat, id);
        self.plan(now + ready, SimEvent::Move, id);
    }

    pub(super) fn command(&mut self, id: usize, command: Command) {
        let (host, process) = (&mut self.run.host, &mut self.processes[id]);
        command.state().into_iter().for_each(|copy| _ = host.copies.entry(copy).or_default());
        match &command {
            Command::Halt { digests, .. } => {
                host.is_recovering = true;
                // The rank that was lost may have been the flipped one's last witness. In a sharded run all
                // then take the verified state, which undoes the flip.
                self.is_blind |= !digests && self.flipped.is_some() && !host.scenario.is_sharded;
            }
            Command::Join(Membership { generation, members, .. }) => {
                host.exchanges.entry(*generation).or_insert_with(|| ShmAllReduce::new(members));
                process.told = None;
            }
            Command::Order(order) => host.is_recovering &= order.number < ORDERS_AHEAD as u64,
            Command::HandOver { .. } => {}
        }
        if host.fires(InjectedFault::LostCommand) {
            process.is_suspect = true;
            return;
        }
        process.commands.push_back(command);
        let time = host.arrival(&mut process.last_command);
        self.plan(time, SimEvent::Command, id);
    }

    /// Lets one of a process's threads run.
    pub(super) fn animate(&mut self, sim_event: SimEvent, id: usize) {
        let (host, process) = (&mut self.run.host, &mut self.processes[id]);
        match sim_event {
            SimEvent::Command => process.model.hear(process.commands.pop_front().unwrap()),
            SimEvent::Beat => {
                process.model.beat(host);
                self.plan(self.run.host.now + BEAT, SimEvent::Beat, id);
            }
            _ => self.step(id),
        }
        if sim_event != SimEvent::Move {
            self.wake(id, 0);
        }
        for report in std::mem::take(&mut self.processes[id].model.said) {
            let (host, process) = (&mut self.run.host, &mut self.processes[id]);
            if host.fires(InjectedFault::LostReport) {
                process.is_suspect |= !matches!(report, Report::Heartbeat { .. });
                continue;
            }
            process.reports.push_back(report);
            let time = host.arrival(&mut process.last_report);
            self.plan(time, SimEvent::Report, id);
        }
    }

    fn wake(&mut self, id: usize, after: u64) {
        if !std::mem::replace(&mut self.processes[id].will_move, true) {
            self.plan(self.run.host.now + after, SimEvent::Move, id);
        }
    }

    fn step(&mut self, id: usize) {
        let (host, process) = (&mut self.run.host, &mut self.processes[id]);
        if process.is_stuck {
            return;
        }
        if process.model.is_starting()
            && (process.is_doomed || host.fires(InjectedFault::FailedStart))
        {
            return self.crash(id);
        }
        process.will_move = false;
        let next = process.model.advance(host);
        if std::mem::take(&mut process.model.has_restored) && self.flipped == Some(id) {
            self.flipped = None;
            self.is_blind |= !host.scenario.is_sharded;
        }
        let is_slow = host.scenario.slow_rank == Some(process.model.rank);
        let mut time = host.below(4);
        if process.model.is_computing() {
            time += if is_slow { 250 } else { 20 + host.below(20) };
            if host.fires(InjectedFault::Crawl) {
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
        let (host, process) = (&mut self.run.host, &mut self.processes[id]);
        let has_peers = process.model.peers(host) > 0;
        if host.fires(InjectedFault::Crash) {
            process.reports.extend(process.model.said.iter().cloned());
            let time = host.arrival(&mut process.last_report);
            for _ in std::mem::take(&mut process.model.said) {
                self.plan(time, SimEvent::Report, id);
            }
            self.crash(id);
        } else if host.fires(InjectedFault::CrashUnheard) {
            process.model.said.clear();
            process.reports.truncate(host.below(1 + process.reports.len() as u64) as usize);
            self.crash(id);
        } else if host.now > process.frozen_until + BEAT && host.fires(InjectedFault::Pause) {
            process.frozen_until = host.now + host.below(SILENCE / 4);
        } else if host.fires(InjectedFault::Freeze) {
            let time = SILENCE - BEAT + host.below(2 * BEAT);
            (process.frozen_until, process.is_suspect) = (host.now + time, true);
        } else if host.fires(InjectedFault::FreezeForGood) {
            (process.frozen_until, process.is_suspect) = (2 * LONGEST_RUN, true);
        } else if host.fires(InjectedFault::Stuck) {
            (process.is_stuck, process.is_suspect, process.model.is_crawling) = (true, true, false);
        } else if has_peers && !has_mute && host.fires(InjectedFault::Mute) {
            (process.model.is_mute, process.is_suspect) = (true, true);
        } else if has_peers && self.flipped.is_none() && host.fires(InjectedFault::Flip) {
            process.model.weights ^= 1 << host.below(64);
            self.flipped = Some(id);
        }
    }

    pub(super) fn crash(&mut self, id: usize) {
        let process = &mut self.processes[id];
        (process.is_dead, process.is_suspect) = (true, true);
        let time = self.run.host.arrival(&mut process.last_report);
        self.plan(time, SimEvent::Exit, id);
    }
}
