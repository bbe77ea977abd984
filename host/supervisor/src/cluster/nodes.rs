//! The coordinator's side: which machines are there, and the ranks on each.

mod acceptor;
mod event;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use trainer_base::limits::RANKS;
use trainer_base::text::printable;
use trainer_base::{ConfigError, Fault, FaultKind, Limits, SharedFile};
use trainer_control::{Command, StateId};
use trainer_graph::StoredTypes;
use trainer_telemetry::status::host_name;

use self::acceptor::{Acceptor, Event};
pub use self::event::NodeEvent;
use super::link::{FROZEN, Frame, Link};
use super::messages::{ExitReason, Hello, ProcessId, ToAgent, ToCoordinator};
use super::{Fingerprint, Launch};
use crate::local_ranks::Placement;

/// How long a run that is finished already waits to tell its machines so.
const LAST_CALL: Duration = Duration::from_secs(20);

struct Node {
    number: usize,
    host: String,
    from: SocketAddr,
    ranks: Range<usize>,
    link: Link,
    /// The copies that it holds or is making, and whether it has all of each.
    copies: BTreeMap<StateId, bool>,
    last_heard: Duration,
}

impl Node {
    fn title(&self) -> String {
        title(self.number, &self.host, self.from)
    }
}

fn title(node: usize, host: &str, from: SocketAddr) -> String {
    format!("machine {node} ({host}, {})", from.ip())
}

pub struct Cluster {
    pub launch: Launch,
    pub session: String,
    pub fingerprint: Fingerprint,
    /// The size of a copy of the state. Like the fingerprint, it is set once the run is checked.
    pub state_bytes: usize,
    limits: Limits,
    acceptor: Acceptor,
    /// Connections that have yet to say hello, and the machines that have joined, by connection.
    callers: HashMap<u64, (Link, SocketAddr)>,
    nodes: BTreeMap<u64, Node>,
    /// The ranks of each machine that has ever come, so that one which returns has the same.
    blocks: BTreeMap<usize, Range<usize>>,
    /// Why each machine that is missing was last refused or lost.
    reasons: BTreeMap<usize, String>,
    /// The connection and serial of each rank that is on another machine.
    processes: HashMap<usize, (u64, u64)>,
    started: u64,
    /// The port of every rank's peer listener.
    pub ports: HashMap<usize, u16>,
    events: Vec<NodeEvent>,
}

impl Cluster {
    /// Opens the port. Machines that connect wait there until [`on_delivery`](Self::on_delivery)
    /// admits them.
    pub fn open(launch: Launch, own_ranks: usize, limits: Limits) -> Result<Self, ConfigError> {
        let acceptor = Acceptor::open(&launch, limits.silence).map_err(|error| {
            ConfigError::new(format_args!("cannot listen on port {}", launch.port), error)
                .with_lines([
                    "Choose another with --coordinator HOST:PORT, or TRAINER_COORDINATOR.".into(),
                ])
        })?;
        Ok(Self {
            launch,
            session: format!("{:?} {}", SystemTime::now(), std::process::id()),
            fingerprint: Fingerprint::default(),
            state_bytes: 0,
            limits,
            acceptor,
            callers: HashMap::new(),
            nodes: BTreeMap::new(),
            blocks: [(0, 0..own_ranks)].into(),
            reasons: BTreeMap::new(),
            processes: HashMap::new(),
            started: 0,
            ports: HashMap::new(),
            events: Vec::new(),
        })
    }

    /// The next thing to happen. Nothing is lost if the wait is cancelled.
    pub async fn next(&mut self) -> Incoming {
        Incoming(self.acceptor.next().await)
    }

    pub fn on_delivery(
        &mut self,
        now: Duration,
        Incoming((link_id, event)): Incoming,
    ) -> Vec<NodeEvent> {
        match event {
            Event::Called(link, from) => _ = self.callers.insert(link_id, (link, from)),
            Event::Incoming(frame) if self.nodes.contains_key(&link_id) => {
                self.hear_node(now, link_id, frame)
            }
            Event::Incoming(Frame::Message(ToCoordinator::Hello(hello))) => {
                self.admit(now, link_id, hello)
            }
            Event::Incoming(_) => {}
            Event::Ended(why) => {
                self.callers.remove(&link_id);
                self.lose(link_id, &why);
            }
        }
        std::mem::take(&mut self.events)
    }

    fn hear_node(&mut self, now: Duration, link_id: u64, frame: Frame<ToCoordinator>) {
        let Some(node) = self.nodes.get_mut(&link_id) else { return };
        node.last_heard = now;
        let (number, ranks) = (node.number, node.ranks.clone());
        let living = |ProcessId { rank, serial }| {
            (self.processes.get(&rank) == Some(&(link_id, serial))).then_some(rank)
        };
        let event = match frame {
            Frame::Beat | Frame::Message(ToCoordinator::Hello(_)) => None,
            Frame::Piece(piece) => match piece.check(self.state_bytes) {
                Ok(()) => Some(NodeEvent::Copying { ranks, piece: Some(piece) }),
                Err(what) => return self.lose(link_id, &format!("it sent {what}")),
            },
            Frame::Message(ToCoordinator::Receiving) => {
                Some(NodeEvent::Copying { ranks, piece: None })
            }
            Frame::Message(ToCoordinator::Started { process_id, pid }) => {
                living(process_id).map(|rank| NodeEvent::Started { node: number, rank, pid })
            }
            Frame::Message(ToCoordinator::Said { process_id, delivery }) => {
                living(process_id).map(|rank| NodeEvent::Said { rank, delivery })
            }
            Frame::Message(ToCoordinator::ThreadStatuses { process_id, thread_snapshots }) => {
                living(process_id).map(|rank| NodeEvent::ThreadStatuses { rank, thread_snapshots })
            }
            Frame::Message(ToCoordinator::Leaving) => {
                return self.lose(link_id, "it was told to stop");
            }
        };
        self.events.extend(event);
    }

    fn admit(
        &mut self,
        now: Duration,
        link_id: u64,
        Hello { node, ranks, host, fingerprint }: Hello,
    ) {
        let Some((link, from)) = self.callers.remove(&link_id) else { return };
        let ranks = match self
            .fingerprint
            .difference(&fingerprint)
            .map_or_else(|| self.block(node, ranks), Err)
        {
            Ok(ranks) => ranks,
            Err(why) => {
                _ = link.send(&ToAgent::ExitReason(ExitReason::Refused(format!(
                    "this machine is refused: {}",
                    printable(&why)
                ))));
                let message = format!("{} is refused: {why}", title(node, &host, from));
                self.reasons.insert(node, format!("it was refused, as {why}"));
                let fault = Fault::new(FaultKind::Mismatch, message);
                return self.events.push(NodeEvent::Lost { ranks: 0..0, fault });
            }
        };
        // Most likely it is the same machine, back before its old connection has timed out.
        if let Some((&old, earlier)) = self.nodes.iter().find(|(_, it)| it.number == node) {
            let why = format!("{host} has joined as machine {node}");
            _ = earlier.link.send(&ToAgent::ExitReason(ExitReason::Failed(printable(&why))));
            self.lose(old, &why);
        }
        _ = link.send(&ToAgent::Welcome { first_rank: ranks.start, session: self.session.clone() });
        self.events.push(NodeEvent::Joined { node, host: host.clone(), ranks: ranks.clone() });
        let copies = BTreeMap::new();
        self.nodes.insert(
            link_id,
            Node { number: node, host, from, ranks, link, copies, last_heard: now },
        );
    }

    /// Ranks are numbered in the order in which their machines first arrive.
    fn block(&mut self, node: usize, count: usize) -> Result<Range<usize>, String> {
        if node == 0 || node >= RANKS {
            return Err(format!("an agent cannot be machine {node}"));
        }
        let first = match self.blocks.get(&node) {
            Some(block) if block.len() == count => block.start,
            _ => self.blocks.values().map(|block| block.end).max().unwrap_or_default(),
        };
        let block = first..first.saturating_add(count);
        if block.end > RANKS {
            return Err(format!("a job has at most {RANKS} ranks"));
        }
        self.blocks.insert(node, block.clone());
        Ok(block)
    }

    fn lose(&mut self, link_id: u64, why: &str) {
        let Some(node) = self.nodes.remove(&link_id) else { return };
        self.processes.retain(|_, (other, _)| *other != link_id);
        self.reasons.insert(node.number, why.into());
        let fault =
            Fault::new(FaultKind::NodeLost, format_args!("{} is lost: {why}", node.title()));
        self.events.push(NodeEvent::Lost { ranks: node.ranks, fault });
    }

    /// The machines that are there, the coordinator's too.
    pub fn present(&self) -> usize {
        1 + self.nodes.len()
    }

    /// Who has arrived, who is missing, and where they were expected.
    pub fn node_states(&self) -> Vec<String> {
        let mut arrived: Vec<_> = self.nodes.values().collect();
        arrived.sort_by_key(|node| node.number);
        let is_missing = |number: &usize| arrived.iter().all(|node| node.number != *number);
        let numbers: BTreeSet<_> =
            (1..self.launch.nodes).chain(self.reasons.keys().copied()).collect();
        let missing =
            numbers.into_iter().filter(is_missing).map(|number| match self.reasons.get(&number) {
                Some(why) => format!("machine {number} ({why})"),
                None => format!("machine {number}"),
            });
        let own = format!("machine 0 ({})", host_name());
        let arrived = [own].into_iter().chain(arrived.iter().map(|node| node.title()));
        let (arrived, missing) =
            (Vec::from_iter(arrived).join(", "), Vec::from_iter(missing).join(", "));
        let address = self.launch.address();
        let lines = [format!("Arrived: {arrived}."), format!("Missing: {missing}.")];
        let place = format!("They should connect to {address}, which is listening.");
        lines.into_iter().chain([place]).chain(self.acceptor.last_stranger()).collect()
    }

    /// The ranks of machines that have been quiet for long enough to be in doubt.
    pub fn quiet_ranks(&self, now: Duration) -> impl Iterator<Item = Range<usize>> {
        let quiet =
            self.nodes.values().filter(move |it| now - it.last_heard > self.limits.silence.0 / 2);
        quiet.map(|node| node.ranks.clone())
    }

    fn node_of(&mut self, rank: usize) -> Option<(u64, &mut Node)> {
        let mut nodes = self.nodes.iter_mut();
        nodes.find(|(_, node)| node.ranks.contains(&rank)).map(|(&link_id, node)| (link_id, node))
    }

    /// Before any of the machine's ranks is started.
    pub fn send_frozen(
        &self,
        node: usize,
        frozen: &Arc<SharedFile>,
        types: &StoredTypes,
    ) -> io::Result<()> {
        self.nodes.values().filter(|it| it.number == node).try_for_each(|node| {
            node.link.send_copy(FROZEN, frozen.clone())?;
            node.link.send(&ToAgent::StoredTypes(types.clone()))
        })
    }

    pub fn start(&mut self, rank: usize) -> io::Result<()> {
        self.started += 1;
        let serial = self.started;
        let Some((link_id, node)) = self.node_of(rank) else { return Ok(()) };
        node.link.send(&ToAgent::Start(ProcessId { rank, serial }))?;
        self.processes.insert(rank, (link_id, serial));
        Ok(())
    }

    pub fn kill(&mut self, rank: usize) -> io::Result<()> {
        let node = self.processes.remove(&rank).and_then(|(link_id, _)| self.nodes.get(&link_id));
        node.map_or(Ok(()), |node| node.link.send(&ToAgent::Kill { rank }))
    }

    /// The agents stay until the last checkpoint is written, and [`close`](Self::close).
    pub fn kill_all(&mut self) {
        self.announce_stop();
        Vec::from_iter(self.processes.keys().copied())
            .into_iter()
            .for_each(|rank| _ = self.kill(rank));
    }

    /// `copy` is the one that the command names. It goes first, if the rank is to read it.
    pub fn send(
        &mut self,
        rank: usize,
        command: Command,
        copy: Option<Arc<SharedFile>>,
        is_sharded: bool,
    ) -> io::Result<()> {
        let placement = self.placement(&command);
        let node = self.processes.get(&rank).and_then(|(link_id, _)| self.nodes.get_mut(link_id));
        let Some(node) = node else { return Ok(()) };
        if let Some((id, copy)) = command.state().zip(copy) {
            let is_whole = node.copies.entry(id).or_insert(command.hands_over() && !is_sharded);
            if !command.hands_over() && !std::mem::replace(is_whole, true) {
                node.link.send_copy(id, copy)?;
            }
        }
        node.link.send(&ToAgent::Send { rank, command, placement })
    }

    /// For a command to join a generation.
    pub fn placement(&self, command: &Command) -> Option<Placement> {
        let Command::Join(membership) = command else { return None };
        let link_of = |rank: &usize| self.processes.get(rank).map(|(link_id, _)| link_id);
        let mut placement = Placement { rank_offsets: vec![0], ports: Vec::new() };
        for ranks in membership.members.chunk_by(|one, next| link_of(one) == link_of(next)) {
            let ip = link_of(&ranks[0])
                .and_then(|link_id| self.nodes.get(link_id))
                .map(|node| node.from.ip());
            let port = self.ports.get(&ranks[0]).copied().unwrap_or_default();
            placement
                .rank_offsets
                .push(placement.rank_offsets[placement.ports.len()] + ranks.len());
            placement.ports.push((ip.filter(|ip| !ip.is_loopback()), port));
        }
        Some(placement)
    }

    /// Makes each machine free the copies that are not needed.
    pub fn retain_copies(&mut self, needs: impl Fn(StateId) -> bool) {
        for node in self.nodes.values_mut().filter(|node| !node.copies.keys().all(|&id| needs(id)))
        {
            node.copies.retain(|&id, _| needs(id));
            _ = node.link.send(&ToAgent::Keep(node.copies.keys().copied().collect()));
        }
    }

    pub fn relay_pulse(&self) {
        self.nodes.values().for_each(|node| _ = node.link.send(&ToAgent::Pulse));
    }

    pub fn announce_stop(&self) {
        self.nodes.values().for_each(|node| _ = node.link.send(&ToAgent::Stopping));
    }

    /// Tells every machine that has connected how the run ended.
    pub fn close(self, exit_reason: &ExitReason) {
        self.dismiss(exit_reason, 0);
    }

    /// As [`close`](Self::close), for a run that never began: its machines are still on their way.
    pub fn turn_away(self, exit_reason: &ExitReason) {
        let expected = self.launch.nodes - 1;
        self.dismiss(exit_reason, expected);
    }

    fn dismiss(self, exit_reason: &ExitReason, expected: usize) {
        let known = self.nodes.into_values().map(|node| node.link);
        let known = known.chain(self.callers.into_values().map(|(link, _)| link));
        let late = self.acceptor.close(expected, LAST_CALL.min(self.limits.startup.0));
        let links = known.chain(late);
        Link::close_all(
            links.inspect(|link| _ = link.send(&ToAgent::ExitReason(exit_reason.clone()))),
        );
    }
}

pub struct Incoming((u64, Event));
