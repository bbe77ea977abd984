//! Machines in network namespaces of the test's own making, with a firewall between them.

use std::process::Command;

use super::*;

/// A namespace for each machine, and one for the switch. No address in it leads anywhere else.
pub struct Network(String);

#[track_caller]
fn ip(words: &str) -> String {
    let output = Command::new("ip").args(words.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn address(node: usize) -> String {
    format!("10.77.0.{}", node + 1)
}

impl Network {
    fn new(name: &str) -> Self {
        let network = Self(format!("trainer-test-{name}"));
        let switch = &network.0;
        ip(&format!("netns add {switch}"));
        ip(&format!("-n {switch} link add switch up type bridge"));
        for node in 0..RANKS.len() {
            let own = network.namespace(node);
            ip(&format!("netns add {own}"));
            ip(&format!(
                "-n {switch} link add port{node} up master switch type veth peer wire netns {own}"
            ));
            ip(&format!("-n {own} address add {}/24 dev wire", address(node)));
            ip(&format!("-n {own} link set wire up"));
            ip(&format!("-n {own} link set lo up"));
            network.nft(node, "add table inet test");
            network.nft(node, "add chain inet test in { type filter hook input priority 0 ; }");
        }
        network
    }

    pub fn namespace(&self, node: usize) -> String {
        format!("{}-{node}", self.0)
    }

    fn nft(&self, node: usize, words: &str) -> String {
        ip(&format!("netns exec {} nft {words}", self.namespace(node)))
    }

    /// What matches is dropped as it reaches the machine, so its sender is told nothing.
    fn drop_at(&self, node: usize, matching: &str) {
        self.nft(node, &format!("add rule inet test in iifname wire {matching} counter drop"));
    }

    fn cut(&self, from: usize, to: usize) {
        self.drop_at(to, &format!("ip saddr {}", address(from)));
    }

    /// Gives the packets that were dropped.
    fn heal(&self) -> u64 {
        let of_machine = |node| {
            let rules = self.nft(node, "list chain inet test in");
            self.nft(node, "flush chain inet test in");
            let counts = rules.split("counter packets ").skip(1);
            counts.map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>()
        };
        (0..RANKS.len()).map(of_machine).sum()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in (0..RANKS.len()).map(|node| self.namespace(node)).chain([self.0.clone()]) {
            _ = Command::new("ip").args(["netns", "delete", &name]).output();
        }
    }
}

/// Runs `trial` on the CPU, and then on the stand-ins for GPUs and NCCL.
fn on_each_device(words: &str, trial: impl Fn(&Job, &Network)) {
    for job in [Job::new(ENDLESS), Job::new(ENDLESS).on_standins()] {
        let network = Some(Network::new(&job.host));
        let job = Job { network, host: address(0), ..job }.with(words);
        trial(&job, job.network.as_ref().unwrap());
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn three_machines_give_the_bits_of_one() {
    on_each_device("train.max_steps=25", |job, _| job.finish_and_compare());
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_killed_machine_is_dropped_and_can_rejoin() {
    on_each_device("", |job, _| job.lose_a_machine());
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_restarted_coordinator_resumes_with_its_machines() {
    on_each_device("", |job, _| job.restart_the_coordinator());
}

/// Each cut is from one machine to another. Only the coordinator's side trains, until it is healed.
fn partition(cuts: &[(usize, usize)]) {
    on_each_device("limits.silence=3s", |job, network| {
        let [first, second, third] = job.begin();
        cuts.iter().for_each(|&(from, to)| network.cut(from, to));
        job.await_loss(1, 2, "has sent nothing for 3s");
        job.await_saying(2, "This machine stops training");
        job.first().await_more_steps();
        assert!(network.heal() > 0);
        job.await_ranks(7);
        job.stop_and_compare(first, [second, third], 1);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_silent_partition_heals() {
    partition(&[(0, 2), (1, 2), (2, 0), (2, 1)]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_one_way_partition_heals() {
    partition(&[(2, 0), (2, 1)]);
    partition(&[(0, 2)]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_far_side_of_a_lasting_partition_ends_with_its_cause() {
    on_each_device("limits.silence=3s", |job, network| {
        let first = job.start(0, "");
        job.first().await_events("rank_started", 1);
        let [second, third] = [1, 2].map(|node| job.start(node, "limits.startup=3s"));
        job.await_ranks(5);
        [1, 2].into_iter().for_each(|node| network.cut(node, 0));
        for agent in [second, third] {
            agent
                .end()
                .exited(3)
                .saying(&["the coordinator at 10.77.0.1:21000 was lost (it has sent nothing"]);
        }
        job.first().await_events("fault", 2);
        job.first().await_more_steps();
        job.stop_and_compare(first, [], 2);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn machines_that_cannot_reach_each_other_time_out_and_recover() {
    let job = Job::new(ENDLESS).with("limits.silence=3s limits.stall=3s");
    let job = Job { network: Some(Network::new(&job.host)), host: address(0), ..job };
    let (network, [first, second, third]) = (job.network.as_ref().unwrap(), job.begin());
    network.cut(1, 2);
    let fault = &job.first().await_events("fault", 1)[0];
    assert_has(fault, &["rank_stall", "its gradients did not reach"]);
    assert!(network.heal() > 0);
    job.first().await_recovery(1);
    let faults = job.first().logged("fault").len();
    job.stop_and_compare(first, [second, third], faults);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn five_percent_packet_loss_changes_no_bit() {
    // TCP waits twice as long after each loss in a row.
    on_each_device("train.max_steps=25 limits.silence=30s", |job, network| {
        (0..3).for_each(|node| network.drop_at(node, "numgen random mod 100 < 5"));
        job.finish_and_compare();
        assert!(network.heal() > 10);
    });
}
