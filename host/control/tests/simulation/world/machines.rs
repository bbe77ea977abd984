//! Machines that come and go, and the calls that the real driver makes for them.

use std::ops::Range;
use std::time::Duration;

use trainer_base::{Fault, FaultKind};
use trainer_control::Step;

use super::{SimEvent, World};
use crate::chaos::InjectedFault;
use crate::scenario::{Agents, BEAT, SILENCE, STARTUP, Scenario};

pub const TOO_FEW: &str = "there have been too few machines for too long";

/// The effect of machine faults, as a committed step shows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    WentOnWithout,
    Returned,
    Grew,
    WentOnAfterHold,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Unused,
    Calling,
    Up,
    /// The machine is dead, and the driver counts it until `hangup`.
    Down {
        since: u64,
        hangup: u64,
    },
    Lost,
}

struct Node {
    ranks: Range<usize>,
    link: Link,
    arrivals: usize,
}

pub(super) struct Cluster {
    agents: Agents,
    /// The first is the coordinator's own.
    nodes: Vec<Node>,
    has_begun: bool,
    short_since: Option<u64>,
    /// Whether it has been short of machines since it began.
    was_held: bool,
}

impl Cluster {
    pub fn new(&Scenario { ranks, agents, .. }: &Scenario) -> Self {
        let own = Node { ranks: 0..ranks, link: Link::Up, arrivals: 1 };
        let others = (0..agents.expected + agents.spare).map(|nth| {
            let first = ranks + nth * agents.ranks_each;
            Node { ranks: first..first + agents.ranks_each, link: Link::Unused, arrivals: 0 }
        });
        let nodes = [own].into_iter().chain(others).collect();
        Self { agents, nodes, has_begun: false, short_since: None, was_held: false }
    }

    pub fn ranks(&self) -> usize {
        self.nodes.last().unwrap().ranks.end
    }

    pub fn is_short(&self) -> bool {
        self.short_since.is_some()
    }

    pub fn is_down(&self, rank: usize) -> bool {
        self.nodes.iter().any(|node| node.ranks.contains(&rank) && node.link != Link::Up)
    }

    pub fn turns(&self, step: &Step) -> impl Iterator<Item = Turn> {
        let turns = self.nodes.iter().enumerate().filter_map(|(number, node)| {
            let took_part = step.computed.iter().any(|(rank, _)| node.ranks.contains(rank));
            match took_part {
                false => (node.link == Link::Lost).then_some(Turn::WentOnWithout),
                true if node.arrivals > 1 => Some(Turn::Returned),
                true => (number > self.agents.expected).then_some(Turn::Grew),
            }
        });
        turns.chain((self.was_held && !self.is_short()).then_some(Turn::WentOnAfterHold))
    }

    fn agents_present(&self) -> usize {
        self.nodes[1..].iter().filter(|it| matches!(it.link, Link::Up | Link::Down { .. })).count()
    }
}

impl World<'_> {
    pub(super) fn launch_machines(&mut self) {
        (1..=self.cluster.agents.expected).for_each(|node| self.boot_machine(node));
        self.count_machines();
    }

    fn boot_machine(&mut self, node: usize) {
        self.cluster.nodes[node].link = Link::Calling;
        let time = self.run.host.now + self.run.host.below(4 * BEAT);
        self.plan(time, SimEvent::Arrival, node);
    }

    pub(super) fn admit_machine(&mut self, now: Duration, node: usize) {
        let Node { ranks, link, arrivals } = &mut self.cluster.nodes[node];
        let (ranks, was) = (ranks.clone(), std::mem::replace(link, Link::Up));
        *arrivals += 1;
        if matches!(was, Link::Down { .. }) {
            self.remove_machine(now, node, "it has joined again");
        }
        self.coordinator.add_ranks(now, ranks);
        self.count_machines();
    }

    pub(super) fn hear_hangup(&mut self, now: Duration, node: usize) {
        let link = &mut self.cluster.nodes[node].link;
        // It may have come back meanwhile.
        let Link::Down { since, hangup } = *link else { return };
        if hangup == self.run.host.now {
            *link = Link::Lost;
            let is_silent = hangup - since >= SILENCE;
            let why =
                if is_silent { "its connection was quiet" } else { "its connection was closed" };
            self.remove_machine(now, node, why);
        }
    }

    fn remove_machine(&mut self, now: Duration, node: usize, why: &str) {
        self.count_machines();
        let fault = Fault::new(FaultKind::NodeLost, format_args!("machine {node} is lost: {why}"));
        let ranks = self.cluster.nodes[node].ranks.clone();
        self.coordinator.remove_ranks(now, ranks, fault, "It is taken back if it returns.".into());
    }

    fn count_machines(&mut self) {
        let cluster = &mut self.cluster;
        let needed = if cluster.has_begun { cluster.agents.least } else { cluster.agents.expected };
        let is_short = cluster.agents_present() < needed;
        self.coordinator.hold(is_short);
        cluster.short_since = is_short.then(|| cluster.short_since.unwrap_or(self.run.host.now));
        cluster.was_held |= is_short && cluster.has_begun;
        cluster.has_begun |= !is_short;
    }

    pub(super) fn watch_machines(&mut self, now: Duration) {
        let (cluster, time) = (&mut self.cluster, self.run.host.now);
        for node in &cluster.nodes {
            if matches!(node.link, Link::Down { since, .. } if time - since > SILENCE / 2) {
                self.coordinator.excuse(now, node.ranks.clone());
            }
        }
        if cluster.short_since.is_none_or(|since| time - since <= STARTUP) {
            return;
        }
        if cluster.agents_present() >= cluster.agents.least {
            cluster.has_begun = true;
            self.count_machines();
        } else {
            cluster.short_since = Some(time);
            self.coordinator.abort(Fault::new(FaultKind::NodeLost, TOO_FEW));
        }
    }

    pub(super) fn afflict_machines(&mut self) {
        let (host, agents) = (&mut self.run.host, self.cluster.nodes.len() - 1);
        if agents == 0 {
            return;
        }
        let node = 1 + host.below(agents as u64) as usize;
        let unnoticed = match self.cluster.nodes[node].link {
            Link::Unused if host.fires(InjectedFault::NewMachine) => {
                return self.boot_machine(node);
            }
            Link::Up if host.fires(InjectedFault::MachineCrash) => host.below(10),
            Link::Up if host.fires(InjectedFault::MachineSilence) => SILENCE + host.below(BEAT),
            _ => return,
        };
        if host.chaos.random.chance(0.8) {
            let time = host.now + 10 + host.below(2 * SILENCE);
            self.plan(time, SimEvent::Arrival, node);
        }
        self.kill_machine(node, unnoticed);
    }

    /// Its ranks do not become suspects: the machine is to be blamed, and none of them.
    pub(super) fn kill_machine(&mut self, node: usize, unnoticed: u64) {
        let (host, Node { ranks, link, .. }) = (&mut self.run.host, &mut self.cluster.nodes[node]);
        for &id in self.present[ranks.clone()].iter().flatten() {
            let process = &mut self.processes[id];
            process.is_dead = true;
            process.reports.truncate(host.below(1 + process.reports.len() as u64) as usize);
        }
        let hangup = host.now + unnoticed;
        *link = Link::Down { since: host.now, hangup };
        self.plan(hangup, SimEvent::Hangup, node);
    }
}
